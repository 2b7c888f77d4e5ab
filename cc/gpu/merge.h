// Sums each id's gradient rows, inside whichever kernel needs the sum.
//
// There is a group for every sorted id, so nobody needs to know how many are distinct. All but the
// first of each run return at once. Long runs are split beforehand: the sorted ids are cut into
// windows of 32, 32^2 and 32^3, and a group of its own sums each window that holds one id alone.
// The order of additions follows from the ids, so every run gives the same bits.
#ifndef TF_SPARSE_CC_GPU_MERGE_H_
#define TF_SPARSE_CC_GPU_MERGE_H_

#include <cstdint>

#include "cc/gpu/gpu.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {

inline constexpr int kWindowBits = 5, kLevels = 3;

TF_SPARSE_DEVICE bool StartsRun(const SortedIds& sorted, int64_t i) {
  return i == 0 || sorted.ids[i] != sorted.ids[i - 1];
}

// Gallops, so that the cost follows the logarithm of the run's length.
TF_SPARSE_DEVICE int64_t EndOfRun(const SortedIds& sorted, int64_t begin) {
  const auto inside = [&](int64_t i) {
    return i < sorted.count && sorted.ids[i] == sorted.ids[begin];
  };
  int64_t last = begin, step = 1;
  for (; inside(last + step); step *= 2) last += step;
  for (step /= 2; step > 0; step /= 2) last += inside(last + step) ? step : 0;
  return last + 1;
}

struct Merger {
  // Enqueues the sums of the windows.
  Merger(Queue& queue, const SortedIds& sorted, const Gradient& gradient);

  // Level 0 is single ids.
  TF_SPARSE_HOST_DEVICE int64_t FirstWindow(int level) const {
    int64_t first = 0;
    for (int lower = 1; lower < level; ++lower) first += sorted.count >> lower * kWindowBits;
    return first;
  }

  TF_SPARSE_DEVICE float* WindowSum(int level, int64_t begin) const {
    return window_sums + (FirstWindow(level) + (begin >> level * kWindowBits)) * width;
  }

  // The gradient of one sorted id is a row times a scale.
  TF_SPARSE_DEVICE const char* RowOf(int32_t origin) const {
    return rows.Row(picks ? picks[origin] : origin);
  }
  TF_SPARSE_DEVICE float ScaleOf(int32_t origin) const { return scales ? scales[origin] : 1; }

  // Of sorted ids [begin, end), which are equal.
  template <int V>
  TF_SPARSE_DEVICE Floats<V> Sum(int64_t begin, int64_t end, int64_t column) const {
    Floats<V> sum = {};
    for (int64_t at = begin; at < end;) {
      int level = 0;
      for (int size = 1 << kWindowBits;
           level < kLevels && (at & (size - 1)) == 0 && at + size <= end; size <<= kWindowBits) {
        ++level;
      }
      if (level > 0) {
        AddScaled(sum, Floats<V>::Load(WindowSum(level, at), column), 1);
      } else {
        const int32_t origin = sorted.origins[at];
        AddScaled(sum, Floats<V>::Load(RowOf(origin), column), ScaleOf(origin));
      }
      at += 1 << level * kWindowBits;
    }
    return sum;
  }

  SortedIds sorted;
  DeviceRows rows;
  const int32_t* picks;  // null if the origins are the rows
  const float* scales;
  int64_t width;
  float* window_sums;
};

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_MERGE_H_
