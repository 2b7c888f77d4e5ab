// A vector of N floats, in the compiler's portable vector extension. It compiles to whatever the
// enclosing function's target offers (see isa.h), so no loop is written twice.
#ifndef TF_SPARSE_CC_CPU_LANES_H_
#define TF_SPARSE_CC_CPU_LANES_H_

#include <cstdint>
#include <cstring>

#include "cc/core/scalar.h"
#include "cc/core/storage.h"

namespace tf_sparse {

// The vector type is declared outside Lanes, where GCC would take it for a float until N is known.
template <int N>
struct RawLanes {
  typedef float Type __attribute__((vector_size(4 * N)));
  typedef uint32_t Bits __attribute__((vector_size(4 * N)));
};

template <int N>
struct Lanes {
  typename RawLanes<N>::Type raw;

  // Rows start anywhere; each of these is one unaligned move.
  static Lanes Load(const float* from) {
    typename RawLanes<N>::Type loaded;
    std::memcpy(&loaded, from, sizeof(loaded));
    return {loaded};
  }
  template <class Half>
  static Lanes Load(const Half* from) {
    typename RawLanes<N>::Bits bits;
    if constexpr (N == 1) {
      bits = decltype(bits){from->bits};  // GCC 13 takes a store to the only lane for a read too
    } else {
      for (int i = 0; i < N; ++i) bits[i] = from[i].bits;
    }
    return {Half::template Widen<typename RawLanes<N>::Type>(bits)};
  }
  static Lanes Filled(float value) { return {value - typename RawLanes<N>::Type{}}; }
  void Store(float* to) const {
    const typename RawLanes<N>::Type stored = raw;
    std::memcpy(to, &stored, sizeof(stored));
  }

  friend Lanes operator+(const Lanes& a, const Lanes& b) { return {a.raw + b.raw}; }
  friend Lanes operator-(const Lanes& a, const Lanes& b) { return {a.raw - b.raw}; }
  friend Lanes operator*(const Lanes& a, const Lanes& b) { return {a.raw * b.raw}; }
  friend Lanes operator/(const Lanes& a, const Lanes& b) { return {a.raw / b.raw}; }
  friend Lanes operator+(const Lanes& a, float b) { return {a.raw + b}; }
  friend Lanes operator*(const Lanes& a, float b) { return {a.raw * b}; }

  // The extension has no root. This loop becomes one instruction under -fno-math-errno.
  friend Lanes Sqrt(const Lanes& a) {
    Lanes result;
    for (int i = 0; i < N; ++i) result.raw[i] = tf_sparse::Sqrt(a.raw[i]);
    return result;
  }

  friend Lanes Pow(const Lanes& a, float exponent) {
    Lanes result;
    for (int i = 0; i < N; ++i) result.raw[i] = tf_sparse::Pow(a.raw[i], exponent);
    return result;
  }

  // a * b + c, with one rounding on the instruction sets that have that, which are the wider ones.
  friend Lanes MultiplyAdd(const Lanes& a, const Lanes& b, const Lanes& c) {
    if constexpr (N <= 4) return a * b + c;
    Lanes result;
    for (int i = 0; i < N; ++i) result.raw[i] = __builtin_fmaf(a.raw[i], b.raw[i], c.raw[i]);
    return result;
  }

  friend Lanes Max(const Lanes& a, const Lanes& b) { return {a.raw > b.raw ? a.raw : b.raw}; }

  friend bool AnyEqual(const Lanes& a, float b) {
    const auto equal = a.raw == b;
    uint64_t words[(N + 1) / 2] = {}, any = 0;
    std::memcpy(words, &equal, sizeof(equal));
    for (uint64_t word : words) any |= word;
    return any != 0;
  }

  friend Lanes WhereEqual(const Lanes& a, float b, const Lanes& then, const Lanes& otherwise) {
    return {a.raw == b ? then.raw : otherwise.raw};
  }
};

// Covers [begin, end) with calls of body(Lanes<K>{}, offset), for K = N and then ever smaller.
template <int N, class Body>
void ForEachLanes(int64_t begin, int64_t end, const Body& body) {
  for (; begin + N <= end; begin += N) body(Lanes<N>{}, begin);
  if constexpr (N > 1) {
    if (begin < end) ForEachLanes<(N > 4 ? N / 2 : 1)>(begin, end, body);
  }
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_LANES_H_
