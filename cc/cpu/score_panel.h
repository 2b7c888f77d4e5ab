// The arithmetic of a search: the scores of a block of rows for a panel of queries.
//
// Each lane of a vector is one query, and a row's elements are broadcast from where they lie. So
// the table is never repacked. With many queries the multipliers bound this, and with few, memory.
#ifndef TF_SPARSE_CC_CPU_SCORE_PANEL_H_
#define TF_SPARSE_CC_CPU_SCORE_PANEL_H_

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cc/cpu/buffers.h"
#include "cc/cpu/lane_sum.h"
#include "cc/cpu/lanes.h"
#include "cc/cpu/search.h"

namespace tf_sparse {

// A strip of queries fills the widest vector. A block, a panel and their scores fit the L1 cache.
inline constexpr int kStrip = 16, kPanel = 4 * kStrip, kBlockRows = 48;

using PanelScores = float[kBlockRows][kPanel];

// Queries in strips, in each of which a column's kStrip values lie side by side.
class PackedQueries {
 public:
  PackedQueries(const float* queries, int64_t count, int64_t width) : width_(width) {
    const int64_t size = (count + kStrip - 1) / kStrip * kStrip * width;
    data_ = MakeBuffer<float>(size);
    std::fill_n(data_.get(), size, 0.0f);
    for (int64_t i = 0; i < count; ++i) {
      float* const first = &data_[i / kStrip * kStrip * width + i % kStrip];
      for (int64_t column = 0; column < width; ++column) {
        first[column * kStrip] = queries[i * width + column];
      }
    }
  }

  // `query` must be the first of a strip.
  const float* From(int64_t query) const { return &data_[query * width_]; }

 private:
  int64_t width_;
  Buffer<float> data_;
};

// Rows in float32. All kBlockRows must be readable, though only `size` count.
struct RowBlock {
  // Prepares the rows for `metric`, once they are all there.
  template <int N>
  void Finish(Metric metric, int64_t width) {
    std::fill(rows + size, rows + kBlockRows, rows[0]);
    for (int r = 0; metric == Metric::kCosine && r < size; ++r) {
      LaneSum<N> sum;
      sum.Add(width, [row = rows[r]](auto some, int64_t column) {
        return some.Load(row + column) * some.Load(row + column);
      });
      const float squares = sum.Total();
      scales[r] = squares == 0 ? 0 : 1 / std::sqrt(squares);
    }
  }

  const float* rows[kBlockRows];
  float scales[kBlockRows];
  int size = 0;
};

namespace internal {

// Scores kRows rows for the kVectors * N queries from `queries` on, all in registers.
template <int N, int kRows, int kVectors, bool kIsDistance>
void ScoreTile(const float* const* rows, const float* queries, int64_t width, float* scores) {
  Lanes<N> sums[kRows][kVectors] = {};
  for (int64_t column = 0; column < width; ++column) {
    Lanes<N> of_queries[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int strip = v * N / kStrip, lane = v * N % kStrip;
      of_queries[v] = Lanes<N>::Load(queries + (strip * width + column) * kStrip + lane);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Lanes<N> element = Lanes<N>::Filled(rows[r][column]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Lanes<N> first = kIsDistance ? of_queries[v] - element : of_queries[v];
        sums[r][v] = MultiplyAdd(first, kIsDistance ? first : element, sums[r][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      (kIsDistance ? sums[r][v] * -1.0f : sums[r][v]).Store(scores + r * kPanel + v * N);
    }
  }
}

// A tile reads its rows side by side, which the processor does not recognise as one stream.
inline void FetchAhead(const float* tile, int64_t bytes) {
  const uintptr_t next = reinterpret_cast<uintptr_t>(tile) + 2 * bytes;
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(reinterpret_cast<void*>(next + i));
}

template <int N, bool kIsDistance>
void ScoreTiles(const RowBlock& block, const float* queries, int count, int64_t width,
                PanelScores& scores) {
  if (N == kStrip && count > kPanel - kStrip) {  // only AVX-512 has the registers for this
    for (int r = 0; r < block.size; r += 6) {
      ScoreTile<N, 6, 4, kIsDistance>(block.rows + r, queries, width, scores[r]);
    }
    return;
  }
  constexpr int kRows = N == 16 ? 8 : N == 8 ? 6 : 2;
  for (int first = 0; first < count; first += kStrip) {
    for (int r = 0; r < block.size; r += kRows) {
      if (first == 0) FetchAhead(block.rows[r], kRows * width * sizeof(float));
      ScoreTile<N, kRows, kStrip / N, kIsDistance>(block.rows + r, queries + first * width, width,
                                                   scores[r] + first);
    }
  }
}

}  // namespace internal

// Writes the block's scores for `count` packed queries, at most kPanel, and the rest of their
// strip.
template <int N>
void ScorePanel(const RowBlock& block, const float* queries, int count, int64_t width,
                Metric metric, PanelScores& scores) {
  if (metric == Metric::kSquaredL2) {
    return internal::ScoreTiles<N, true>(block, queries, count, width, scores);
  }
  internal::ScoreTiles<N, false>(block, queries, count, width, scores);
  for (int r = 0; metric == Metric::kCosine && r < block.size; ++r) {
    for (int first = 0; first < count; first += N) {
      (Lanes<N>::Load(scores[r] + first) * block.scales[r]).Store(scores[r] + first);
    }
  }
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_SCORE_PANEL_H_
