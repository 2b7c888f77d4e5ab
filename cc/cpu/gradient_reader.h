// Reads and sums gradient rows in the order of their sorted ids.
#ifndef TF_SPARSE_CC_CPU_GRADIENT_READER_H_
#define TF_SPARSE_CC_CPU_GRADIENT_READER_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/lanes.h"
#include "cc/cpu/sort_ids.h"

namespace tf_sparse {

inline constexpr int64_t kLineBytes = 64;

// Asks for a row's cache lines. Past the first few the processor's own prefetcher takes over.
inline void PrefetchRow(const float* row, int64_t width) {
  constexpr int64_t kMaxFloats = 256;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = begin + std::min(width, kMaxFloats) * sizeof(float);
  for (uintptr_t line = begin & -kLineBytes; line < end; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
  // Without this GCC finds that the function has no effect, and deletes every call of it.
  asm volatile("");
}

// How many rows ahead to prefetch, to keep about as many lines in flight as a core can.
inline int64_t RowsAhead(int64_t width) {
  constexpr int64_t kFloatsAhead = 384;
  return std::clamp<int64_t>(kFloatsAhead / std::max<int64_t>(width, 1), 2, 32);
}

class GradientReader {
 public:
  // For entries [begin, end) of `rows`, which is [ids, width].
  GradientReader(const Entry* entries, int64_t begin, int64_t end, const float* rows, int64_t width)
      : next_(entries + begin),
        end_(entries + end),
        rows_(rows),
        width_(width),
        ahead_(RowsAhead(width)) {
    for (int64_t i = 0; i < ahead_; ++i) Prefetch(i);
  }

  // The sum of the next `count` rows: in `scratch`, or where it lies if there is only one.
  template <int N>
  const float* Sum(int64_t count, float* scratch) {
    const float* sum = scratch;
    if (count == 1) {
      Prefetch(ahead_);
      sum = Row(0);
    } else {
      SumFrom<N, 8>(0, count, scratch);
    }
    next_ += count;
    return sum;
  }

 private:
  const float* Row(int64_t i) const { return rows_ + next_[i].position * width_; }

  void Prefetch(int64_t i) const {
    if (i < end_ - next_) PrefetchRow(Row(i), width_);
  }

  // Sums the columns from `column` on, as many at a time as K registers hold, and then fewer.
  template <int N, int K>
  void SumFrom(int64_t column, int64_t count, float* sum) const {
    for (; column + N * K <= width_; column += N * K) SumTile<N, K>(column, count, sum);
    if (column == width_) return;
    if constexpr (K > 1) {
      SumFrom<N, K / 2>(column, count, sum);
    } else if constexpr (N > 1) {
      // Summing some columns again is cheaper than summing the last few one by one.
      if (width_ > N) return SumTile<N, 1>(width_ - N, count, sum);
      SumFrom<(N > 4 ? N / 2 : 1), 1>(column, count, sum);
    }
  }

  template <int N, int K>
  void SumTile(int64_t column, int64_t count, float* sum) const {
    Lanes<N> tile[K];
    if (column == 0) Prefetch(ahead_);
    for (int k = 0; k < K; ++k) tile[k] = Lanes<N>::Load(Row(0) + column + k * N);
    for (int64_t i = 1; i < count; ++i) {
      if (column == 0) Prefetch(ahead_ + i);
      const float* const row = Row(i) + column;
      for (int k = 0; k < K; ++k) tile[k] = tile[k] + Lanes<N>::Load(row + k * N);
    }
    for (int k = 0; k < K; ++k) tile[k].Store(sum + column + k * N);
  }

  const Entry* next_;
  const Entry* const end_;
  const float* const rows_;
  const int64_t width_, ahead_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_GRADIENT_READER_H_
