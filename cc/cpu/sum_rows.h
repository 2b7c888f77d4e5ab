// Sums rows that lie anywhere, in registers: an id's gradient rows, or a bag's rows of a table.
#ifndef TF_SPARSE_CC_CPU_SUM_ROWS_H_
#define TF_SPARSE_CC_CPU_SUM_ROWS_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/lanes.h"

namespace tf_sparse {

inline constexpr int64_t kLineBytes = 64;

// Asks for a row's cache lines. Past the first few the processor's own prefetcher takes over.
inline void PrefetchBytes(const void* row, int64_t bytes) {
  constexpr int64_t kMaxBytes = 1024;
  const uintptr_t begin = reinterpret_cast<uintptr_t>(row);
  const uintptr_t end = begin + std::min(bytes, kMaxBytes);
  for (uintptr_t line = begin & -kLineBytes; line < end; line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(line));
  }
  // Without this GCC finds that the function has no effect, and deletes every call of it.
  asm volatile("");
}

// How many rows ahead to prefetch, to keep about as many lines in flight as a core can.
inline constexpr int64_t kMaxRowsAhead = 32;
inline int64_t RowsAhead(int64_t width) {
  constexpr int64_t kFloatsAhead = 384;
  return std::clamp<int64_t>(kFloatsAhead / std::max<int64_t>(width, 1), 2, kMaxRowsAhead);
}

// `Rows` has Row(i), a pointer to elements of any storage, and Later(i), a row to prefetch.
template <class Rows, bool kScaled>
struct RowSum {
  // Writes the sum of rows [begin, end), which must be at least one, in their order.
  template <int N>
  void Write(int64_t begin, int64_t end, float* sum) const {
    WriteFrom<N, 8>(0, begin, end, sum);
  }

  // Sums the columns from `column` on, as many at a time as K registers hold, and then fewer.
  template <int N, int K>
  void WriteFrom(int64_t column, int64_t begin, int64_t end, float* sum) const {
    for (; column + N * K <= width; column += N * K) WriteTile<N, K>(column, begin, end, sum);
    if (column == width) return;
    if constexpr (K > 1) {
      WriteFrom<N, K / 2>(column, begin, end, sum);
    } else if constexpr (N > 1) {
      // Summing some columns again is cheaper than summing the last few one by one.
      if (width > N) return WriteTile<N, 1>(width - N, begin, end, sum);
      WriteFrom<(N > 4 ? N / 2 : 1), 1>(column, begin, end, sum);
    }
  }

  template <int N, int K>
  void WriteTile(int64_t column, int64_t begin, int64_t end, float* sum) const {
    Lanes<N> tile[K];
    const auto read = [&](int64_t i, auto take) {
      const auto* const row = rows.Row(i) + column;
      // The same columns of a later row: a number of lines that the compiler knows.
      constexpr int kBytes = N * K * sizeof(*row);
      const char* const later = reinterpret_cast<const char*>(rows.Later(i) + column);
      for (int byte = 0; byte < kBytes; byte += kLineBytes) __builtin_prefetch(later + byte);
      if (column + N * K == width) __builtin_prefetch(later + kBytes - 1);
      for (int k = 0; k < K; ++k) {
        const Lanes<N> loaded = Lanes<N>::Load(row + k * N);
        take(tile[k], kScaled ? loaded * scales[i] : loaded);
      }
    };
    read(begin, [](Lanes<N>& total, const Lanes<N>& term) { total = term; });
    for (int64_t i = begin + 1; i < end; ++i) {
      read(i, [](Lanes<N>& total, const Lanes<N>& term) { total = total + term; });
    }
    for (int k = 0; k < K; ++k) tile[k].Store(sum + column + k * N);
  }

  Rows rows;
  const float* scales;  // one for each row, if kScaled
  int64_t width;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_SUM_ROWS_H_
