// The GPU core's reading and starting of dynamic tables' rows, against plain loops on the host.

#include "cc/gpu/keys.h"

#include "cc/tests/gpu/fixtures.h"

namespace tf_sparse::gpu {
namespace {

template <class Word>
void CheckRead(Storage storage, int64_t width, bool marks, int offset) {
  constexpr int64_t kRows = 50, kCount = 300;
  constexpr Word kUntouched = 0x1234;
  const Array<Word> array(kRows * width, offset);
  for (int64_t i = 0; i < array.size(); ++i) array[i] = generator();
  const Array<int32_t> rows(kCount);
  for (int64_t i = 0; i < kCount; ++i) rows[i] = static_cast<int>(generator() % (kRows + 2)) - 2;
  const Array<Word> found(std::vector<Word>(kCount * (width + marks), kUntouched));
  TestQueue queue;
  Enqueue(queue, RowRead{array.data(), width, storage, rows.data(), kCount, marks, found.data()});
  queue.Finish();
  for (int64_t i = 0; i < kCount; ++i) {
    const Word* const row = found.data() + i * (width + marks);
    for (int64_t column = 0; column < width; ++column) {
      const Word absent = rows[i] == RowRead::kNew ? kUntouched : 0;
      CHECK(row[column] == (rows[i] < 0 ? absent : array[rows[i] * width + column]));
    }
    CHECK(!marks || row[width] == (rows[i] == RowRead::kZeros ? 0 : static_cast<Word>(0x3C3C3C3C)));
  }
}

TEST(ReadsTheRowsOfKeys) {
  for (int64_t width : {1, 5, 8, 264}) {
    for (int variant = 0; variant < 3; ++variant) {
      CheckRead<uint32_t>(Storage::kFloat32, width, variant == 1, variant == 2);
      CheckRead<uint16_t>(Storage::kBfloat16, width, variant == 1, variant == 2);
    }
  }
}

const std::vector<Initializer> kInitializers = {{Distribution::kConstant, 0.25},
                                                {Distribution::kUniform, -1, 3},
                                                {Distribution::kNormal, 1, 2},
                                                {Distribution::kTruncatedNormal, -1, 0.5}};

// Checks one element against the host's arithmetic. A GPU's erfc may differ in its last bits.
void CheckElement(const void* array, int64_t at, Storage storage, float expected) {
  if (storage == Storage::kFloat32) {
    CHECK(std::abs(static_cast<const float*>(array)[at] - expected) <= 1e-6f);
    return;
  }
  const auto narrow = storage == Storage::kFloat16 ? Float16::Narrow : Bfloat16::Narrow;
  CHECK(static_cast<const uint16_t*>(array)[at] == narrow(expected, kHalfway));
}

// Starts every other row, in an array whose rows have one more element than is written.
void CheckStart(Storage storage, int64_t width, const Array<float>& knots) {
  constexpr int64_t kCount = 200;
  const int64_t pitch = width + 1, bytes = ElementBytes(storage);
  const Array<char> array(std::vector<char>(2 * kCount * pitch * bytes, 7));
  const Array<uint32_t> wide(std::vector<uint32_t>(2 * kCount * width, 7));
  const Array<uint32_t> counts(std::vector<uint32_t>(2 * kCount * 2, 7));
  const Array<FreshState> states({{wide.data(), width, 5}, {counts.data(), 2, 0}}, 0);
  const Array<Initializer> initializers(kInitializers);
  const Array<NewRow> rows(kCount);
  for (int32_t i = 0; i < kCount; ++i) {
    rows[i] = {uint64_t{generator()} * 0x100000001B3, 2 * (i * 7 % int32_t{kCount}), i % 4};
  }
  TestQueue queue;
  Enqueue(queue, RowStart{array.data(), width, pitch, storage, rows.data(), kCount,
                          initializers.data(), knots.data(), states.data(), 2});
  queue.Finish();
  for (const NewRow& row : rows.values()) {
    const Initializer& rule = kInitializers[row.table];
    for (int64_t column = 0; column < width; ++column) {
      const float drawn = row.table == 0 ? rule.first : rule.Uniform(row.hash, column);
      CheckElement(array.data(), row.row * pitch + column, storage,
                   row.table < 2 ? drawn : rule.ToNormal(drawn, knots.data()));
    }
    const char* const rest = array.data() + (row.row * pitch + width) * bytes;
    CHECK(std::all_of(rest, rest + (1 + pitch) * bytes, [](char byte) { return byte == 7; }));
  }
  for (int64_t i = 0; i < wide.size(); ++i) CHECK(wide[i] == (i / width % 2 ? 7 : 5));
  for (int64_t i = 0; i < counts.size(); ++i) CHECK(counts[i] == (i / 2 % 2 ? 7 : 0));
}

TEST(StartsTheRowsOfKeys) {
  const Array<float> knots(kKnots);
  for (int i = 1; i < kKnots; ++i) knots[i] = Quantile(1.0 * i / kKnots);
  for (Storage storage : {Storage::kFloat32, Storage::kFloat16, Storage::kBfloat16}) {
    for (int64_t width : {1, 5, 100}) CheckStart(storage, width, knots);
  }
}

TEST(RefreshesState) {
  const Array<uint32_t> array(std::vector<uint32_t>(300 * 3, 7));
  TestQueue queue;
  Enqueue(queue, StateRefresh{{array.data(), 3, 1}, 10, 280});
  Enqueue(queue, StateRefresh{{array.data(), 3, 2}, 0, 0});
  queue.Finish();
  for (int64_t i = 0; i < array.size(); ++i) CHECK(array[i] == (i >= 30 && i < 870 ? 1 : 7));
}

}  // namespace
}  // namespace tf_sparse::gpu
