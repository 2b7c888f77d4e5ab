#include "cc/cpu/initial_rows.h"

#include <algorithm>
#include <array>
#include <type_traits>

namespace tf_sparse {
namespace {

void Draw(Initializer initializer, uint64_t hash, uint32_t start, int count, Isa isa, float* out) {
  if (initializer.is_constant()) return void(std::fill_n(out, count, initializer.first));
  RunOn(isa, [=](auto) {
    const Initializer unaliased = initializer;  // so that the loop vectorises
    for (int i = 0; i < count; ++i) out[i] = unaliased.Uniform(hash, start + i);
  });
  if (!initializer.is_normal()) return;
  const float* const knots = NormalKnots();
  for (int i = 0; i < count; ++i) out[i] = initializer.ToNormal(out[i], knots);
}

}  // namespace

const float* NormalKnots() {
  static const auto knots = [] {
    std::array<float, kKnots> values{};
    for (int i = 1; i < kKnots; ++i) values[i] = Quantile(1.0 * i / kKnots);
    return values;
  }();
  return knots.data();
}

void WriteInitialRow(const Initializer& initializer, uint64_t hash, Storage storage, int64_t width,
                     Isa isa, void* row) {
  constexpr int64_t kBlock = 256;
  WithElement(storage, [&](auto element) {
    using Element = decltype(element);
    if constexpr (std::is_same_v<Element, float>) {
      Draw(initializer, hash, 0, width, isa, static_cast<float*>(row));
    } else {
      for (int64_t start = 0; start < width; start += kBlock) {
        float values[kBlock];
        const int count = std::min(kBlock, width - start);
        Draw(initializer, hash, start, count, isa, values);
        uint16_t* const out = static_cast<uint16_t*>(row) + start;
        for (int i = 0; i < count; ++i) out[i] = Element::Narrow(values[i], kHalfway);
      }
    }
  });
}

}  // namespace tf_sparse
