// Changing any arithmetic here changes the rows that a seed gives.

#include "cc/cpu/initial_rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "cc/cpu/keys.h"

namespace tf_sparse {
namespace {

// The finalizer of MurmurHash3. Unlike Scramble, it fits the 32-bit lanes of any processor.
uint32_t Mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// Element i of the row with this hash, strictly between 0 and 1.
float Uniform(uint64_t hash, uint32_t i) {
  const uint32_t bits =
      Mix(Mix(static_cast<uint32_t>(hash) + i) ^ static_cast<uint32_t>(hash >> 32));
  return static_cast<int32_t>(bits >> 8 | 1) * 0x1p-24f;
}

// The value that a unit normal variable stays below with probability p, by Newton's method.
float Quantile(double p) {
  double x = 0, step;
  do {
    step = (std::erfc(-x * M_SQRT1_2) / 2 - p) * std::sqrt(2 * M_PI) * std::exp(x * x / 2);
    x -= step;
  } while (std::abs(step) > 1e-7);
  return x;
}

// Interpolating Quantile is within 0.003 of it, except in the outermost segments.
constexpr int kSegments = 4096, kOutermost = 4;
constexpr float kBelowMinusTwo = 0.0227502f;

float InterpolatedQuantile(float p) {
  static const auto knots = [] {
    std::array<float, kSegments> values{};
    for (int i = 1; i < kSegments; ++i) values[i] = Quantile(1.0 * i / kSegments);
    return values;
  }();
  const int i = p * kSegments;
  if (i < kOutermost || i >= kSegments - kOutermost) return Quantile(p);
  return knots[i] + (knots[i + 1] - knots[i]) * (p * kSegments - i);
}

void Draw(Initializer initializer, uint64_t hash, uint32_t start, int count, Isa isa, float* out) {
  const Distribution distribution = initializer.distribution;
  float offset = initializer.first, scale = initializer.second;
  if (distribution == Distribution::kConstant) return void(std::fill_n(out, count, offset));
  const float cut = distribution == Distribution::kTruncatedNormal ? kBelowMinusTwo : 0;
  const bool uniform = distribution == Distribution::kUniform;
  const float low = uniform ? offset : cut, span = uniform ? scale - offset : 1 - 2 * cut;
  RunOn(isa, [=](auto) {
    for (int i = 0; i < count; ++i) out[i] = low + span * Uniform(hash, start + i);
  });
  for (int i = 0; !uniform && i < count; ++i)
    out[i] = offset + scale * InterpolatedQuantile(out[i]);
}

}  // namespace

void Initializer::Write(uint64_t seed, int64_t key, Storage storage, int64_t width, Isa isa,
                        void* row) const {
  constexpr uint32_t kHalfway = 1u << 31;
  constexpr int64_t kBlock = 256;
  const uint64_t hash = Scramble(Scramble(seed + kGolden) ^ Scramble(key));
  WithElement(storage, [&](auto element) {
    using Element = decltype(element);
    if constexpr (std::is_same_v<Element, float>) {
      Draw(*this, hash, 0, width, isa, static_cast<float*>(row));
    } else {
      for (int64_t start = 0; start < width; start += kBlock) {
        float values[kBlock];
        const int count = std::min(kBlock, width - start);
        Draw(*this, hash, start, count, isa, values);
        uint16_t* const out = static_cast<uint16_t*>(row) + start;
        for (int i = 0; i < count; ++i) out[i] = Element::Narrow(values[i], kHalfway);
      }
    }
  });
}

}  // namespace tf_sparse
