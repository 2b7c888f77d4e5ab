// The formats that a table is stored in. Arithmetic is always in float32.
//
// The conversions are integer operations without branches, so that loops of them vectorise, and
// none passes through a float32 denormal, which TensorFlow's threads flush to zero.
#ifndef TF_SPARSE_CC_CORE_STORAGE_H_
#define TF_SPARSE_CC_CORE_STORAGE_H_

#include <cstdint>
#include <cstring>

#include "cc/core/scalar.h"

namespace tf_sparse {

enum class Storage { kFloat32, kFloat16, kBfloat16 };

TF_SPARSE_HOST_DEVICE constexpr int ElementBytes(Storage storage) {
  return storage == Storage::kFloat32 ? 4 : 2;
}

template <class To, class From>
TF_SPARSE_HOST_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// In both formats, Widen takes a float and a uint32_t or vectors of them. Narrow rounds away from
// zero with the probability that makes it unbiased, given uniform `noise`, and keeps exact values.
struct Bfloat16 {
  template <class Float, class Bits>
  TF_SPARSE_HOST_DEVICE static Float Widen(const Bits& bits) {
    return BitCast<Float>(bits << 16);
  }

  TF_SPARSE_HOST_DEVICE static uint16_t Narrow(float value, uint32_t noise) {
    const uint32_t bits = BitCast<uint32_t>(value);
    return ((bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : bits + (noise >> 16)) >> 16;
  }

  uint16_t bits;
};

struct Float16 {
  static constexpr uint32_t kRebias = (127 - 15) << 23, kExponentOne = 1 << 23;
  static constexpr float kLeastNormal = 1.0f / (1 << 14);

  template <class Float, class Bits>
  TF_SPARSE_HOST_DEVICE static Float Widen(const Bits& bits) {
    const Bits exponent = bits & 0x7C00, normal = ((bits & 0x7FFF) << 13) + kRebias;
    const Bits small = BitCast<Bits>(BitCast<Float>(normal + kExponentOne) - kLeastNormal);
    const Bits magnitude = exponent == 0 ? small : exponent == 0x7C00 ? normal + kRebias : normal;
    return BitCast<Float>(magnitude | (bits & 0x8000) << 16);
  }

  TF_SPARSE_HOST_DEVICE static uint16_t Narrow(float value, uint32_t noise) {
    const uint32_t bits = BitCast<uint32_t>(value), magnitude = bits & 0x7FFFFFFF;
    // Subnormals are spaced like the first normal octave, so they are rounded there.
    const uint32_t small = magnitude < kRebias + kExponentOne ? ~0u : 0;
    const float shift = BitCast<float>(small & (kRebias + kExponentOne));
    const uint32_t shifted = BitCast<uint32_t>(BitCast<float>(magnitude) + shift);
    const uint32_t half = (shifted - (small & kExponentOne) - kRebias + (noise >> 19)) >> 13;
    const uint32_t nan_bit = magnitude > 0x7F800000 ? 0x0200 : 0;
    return (bits >> 16 & 0x8000) | (half < 0x7C00 ? half : 0x7C00) | nan_bit;
  }

  uint16_t bits;
};

// Calls body(T{}) with the type of an element.
template <class Body>
void WithElement(Storage storage, const Body& body) {
  if (storage == Storage::kFloat16) return body(Float16{});
  if (storage == Storage::kBfloat16) return body(Bfloat16{});
  body(float{});
}

// The noise for stochastic rounding is a hash of the element's place in the whole table, so it
// depends neither on threads nor on how the table is dealt out to shards.
struct RoundingNoise {
  TF_SPARSE_HOST_DEVICE static uint64_t Mix(uint64_t x) {
    x = (x ^ x >> 31) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9;
    return x ^ x >> 32;
  }

  // The shard's row i is row first_row + i * row_stride of the table.
  static RoundingNoise Make(uint64_t seed, uint64_t step, uint64_t first_row, uint64_t row_stride) {
    return {Mix(Mix(seed + 1) + step) + first_row, row_stride};
  }

  TF_SPARSE_HOST_DEVICE uint32_t OfRow(int64_t row) const { return Mix(origin + row * stride); }

  TF_SPARSE_HOST_DEVICE static uint32_t OfColumn(uint32_t of_row, uint32_t column) {
    uint32_t x = of_row + column * 0x9E3779B9;
    x = (x ^ x >> 16) * 0x85EBCA6B;
    return (x ^ x >> 13) * 0xC2B2AE35;
  }

  uint64_t origin = 0, stride = 1;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_STORAGE_H_
