// Half-precision storage, against the formats' definitions, and the buffers that are kept.

#include "cc/core/storage.h"

#include <cmath>
#include <limits>

#include "cc/cpu/apply.h"
#include "cc/cpu/buffers.h"
#include "cc/cpu/half_rows.h"
#include "cc/tests/check.h"
#include "cc/tests/inputs.h"

namespace tf_sparse {
namespace {

double ValueOf(uint32_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1, exponent = (bits & 0x7FFF) >> fraction_bits;
  const double fraction = std::ldexp(bits % (1 << fraction_bits), -fraction_bits);
  const double magnitude = exponent == top ? (fraction == 0 ? INFINITY : NAN)
                           : exponent == 0 ? std::ldexp(fraction, 1 - top / 2)
                                           : std::ldexp(1 + fraction, exponent - top / 2);
  return bits & 0x8000 ? -magnitude : magnitude;
}

template <class Half>
void CheckEveryValue(Storage storage, int fraction_bits) {
  std::vector<uint16_t> all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = i;
  std::vector<float> wide(all.size());
  TableView table{1, 1 << 16, all.data()};
  table.storage = storage;
  for (Isa isa : Isas()) {
    WidenRow(table, 0, 0, table.width, wide.data(), isa);
    for (uint32_t bits : all) {
      const double value = ValueOf(bits, fraction_bits);
      CHECK(std::isnan(value) ? std::isnan(wide[bits]) : wide[bits] == value);
    }
  }
  for (uint32_t bits : all) {
    const float value = wide[bits];
    for (uint32_t noise : {0u, ~0u}) {
      const uint16_t narrow = Half::Narrow(value, noise);
      CHECK(std::isnan(value) ? std::isnan(wide[narrow]) : narrow == bits);
    }
    if (!std::isfinite(value) || !std::isfinite(wide[bits + 1])) continue;
    // A quarter of the way to the next value goes there for the top quarter of the noise.
    const float between = value + (wide[bits + 1] - value) / 4;
    CHECK(Half::Narrow(between, 0xBFFFFFFF) == bits &&
          Half::Narrow(between, 0xC0000000) == bits + 1);
  }
}

TEST(HalfFormatsConvertEveryValue) {
  CheckEveryValue<Float16>(Storage::kFloat16, 10);
  CheckEveryValue<Bfloat16>(Storage::kBfloat16, 7);
  CHECK(Float16::Narrow(-1e6f, 0) == 0xFC00);
  CHECK(Float16::Narrow(std::numeric_limits<float>::max(), ~0u) == 0x7C00);
}

TEST(HalfTablesGetTheSameBitsOnAnyThreadsAndInstructionSet) {
  for (Storage storage : {Storage::kFloat16, Storage::kBfloat16}) {
    for (int64_t width : {3, 50, 769}) {
      const int64_t rows = 150000 / std::max<int64_t>(width, 16);
      const std::vector<int64_t> ids = SkewedIds(rows, rows - 1);
      const std::vector<float> gradient = Floats(rows * width);
      const auto run = [&](int threads, Isa isa) {
        std::vector<uint16_t> weights(rows * width, 0x3C00);
        std::vector<float> squares(rows);
        const TableView table{rows, width, weights.data(), {}, squares.data(), storage};
        const double epsilons[] = {0, 1e-8};
        const RowWiseAdagrad rule(0.01, epsilons);
        Team team(threads, ScheduleOnNewThread, isa);
        SortedIds sorted;
        sorted.Sort(ids.data(), rows, rows - 1, team);
        ApplyRows(rule, {1, 0, 0.5}, table, sorted, {gradient.data(), rows, width},
                  Duplicates::kSum, team);
        ApplyDense(rule, {}, table, gradient.data(), team);
        return weights;
      };
      const std::vector<uint16_t> expected = run(1, Isa::kBaseline);
      CHECK(expected[0] != 0x3C00);
      for (Isa isa : Isas()) CHECK(run(3, isa) == expected);
    }
  }
}

TEST(BuffersAreReusedAndBounded) {
  constexpr size_t kBytes = 40 << 20;  // more than any other test holds at once
  const void* const first = MakeBuffer<char>(kBytes).get();
  CHECK(MakeBuffer<char>(kBytes + 1000).get() == first);
  CHECK(reinterpret_cast<uintptr_t>(first) % kBufferAlignment == 0);
  for (size_t bytes = kBytes; bytes > 1000; bytes = bytes * 3 / 4)
    MakeBuffer<char>(bytes)[bytes - 1] = 1;
  CHECK(kBytes < IdleBufferBytes() && IdleBufferBytes() < kBytes * 9 / 4);
}

}  // namespace
}  // namespace tf_sparse
