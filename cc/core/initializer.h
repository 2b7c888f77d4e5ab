// The arithmetic of the row that a key starts with, on any device. Changing any of it changes the
// rows that a seed gives.
#ifndef TF_SPARSE_CC_CORE_INITIALIZER_H_
#define TF_SPARSE_CC_CORE_INITIALIZER_H_

#include <cmath>
#include <cstdint>

#include "cc/core/scalar.h"

namespace tf_sparse {

enum class Distribution { kConstant, kUniform, kNormal, kTruncatedNormal };

// The noise with which Narrow in storage.h rounds to the nearest.
inline constexpr uint32_t kHalfway = 1u << 31;

// Knot i is Quantile(i / kKnots). Between them a line is within 0.003 of it, but for the outermost.
inline constexpr int kKnots = 4096, kOutermostKnots = 4;

// The value that a unit normal variable stays below with probability p, by Newton's method.
TF_SPARSE_HOST_DEVICE inline float Quantile(double p) {
  double x = 0, step;
  do {
    step = (erfc(-x * M_SQRT1_2) / 2 - p) * sqrt(2 * M_PI) * exp(x * x / 2);
    x -= step;
  } while (fabs(step) > 1e-7);
  return x;
}

// An element is Uniform, and for a normal distribution then ToNormal of that.
struct Initializer {
  TF_SPARSE_HOST_DEVICE bool is_constant() const { return distribution == Distribution::kConstant; }
  TF_SPARSE_HOST_DEVICE bool is_normal() const { return distribution >= Distribution::kNormal; }

  // Element i of the row with this hash: between the limits, or else a probability.
  TF_SPARSE_HOST_DEVICE float Uniform(uint64_t hash, uint32_t i) const {
    constexpr float kBelowMinusTwo = 0.0227502f;
    const float cut = distribution == Distribution::kTruncatedNormal ? kBelowMinusTwo : 0;
    const float low = is_normal() ? cut : first, span = is_normal() ? 1 - 2 * cut : second - first;
    const uint32_t bits =
        Mix(Mix(static_cast<uint32_t>(hash) + i) ^ static_cast<uint32_t>(hash >> 32));
    return low + span * (static_cast<int32_t>(bits >> 8 | 1) * 0x1p-24f);
  }

  TF_SPARSE_HOST_DEVICE float ToNormal(float p, const float* knots) const {
    const int i = p * kKnots;
    const bool is_outermost = i < kOutermostKnots || i >= kKnots - kOutermostKnots;
    const float unit =
        is_outermost ? Quantile(p) : knots[i] + (knots[i + 1] - knots[i]) * (p * kKnots - i);
    return first + second * unit;
  }

  // The finalizer of MurmurHash3, which fits the 32-bit lanes of any processor.
  TF_SPARSE_HOST_DEVICE static uint32_t Mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  Distribution distribution = Distribution::kConstant;
  float first = 0, second = 0;  // the value, the two limits, or the mean and the deviation
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_INITIALIZER_H_
