#include "cc/cpu/initial_rows.h"

#include <cmath>
#include <type_traits>

#include "cc/cpu/keys.h"

namespace tf_sparse {
namespace {

// SplitMix64. Changing anything here changes the rows that a seed gives.
struct Stream {
  uint64_t Next() { return Scramble(state += kGolden); }
  uint64_t state;
};

float Unit(uint32_t bits) { return (bits >> 8) * 0x1p-24f; }  // in [0, 1)

// By Box and Muller.
float Normal(uint64_t bits) {
  return std::sqrt(-2 * std::log(1 - Unit(bits))) * std::cos(6.2831853f * Unit(bits >> 32));
}

float Draw(const Initializer& initializer, Stream& stream) {
  const auto [distribution, first, second] = initializer;
  if (distribution == Distribution::kConstant) return first;
  if (distribution == Distribution::kUniform) return first + (second - first) * Unit(stream.Next());
  float value = Normal(stream.Next());
  while (distribution == Distribution::kTruncatedNormal && std::abs(value) >= 2) {
    value = Normal(stream.Next());
  }
  return first + second * value;
}

}  // namespace

void Initializer::Write(uint64_t seed, int64_t key, Storage storage, int64_t width,
                        void* row) const {
  constexpr uint32_t kHalfway = 1u << 31;
  WithElement(storage, [=, initializer = *this](auto element) {
    using Element = decltype(element);
    Stream stream{Scramble(Scramble(seed + kGolden) ^ Scramble(key))};
    for (int64_t i = 0; i < width; ++i) {
      const float value = Draw(initializer, stream);
      if constexpr (std::is_same_v<Element, float>) {
        static_cast<float*>(row)[i] = value;
      } else {
        static_cast<uint16_t*>(row)[i] = Element::Narrow(value, kHalfway);
      }
    }
  });
}

}  // namespace tf_sparse
