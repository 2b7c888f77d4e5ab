// Checks, sorts, counts and de-duplicates ids.

#include "cc/gpu/merge.h"
#include "cc/gpu/primitives.h"

namespace tf_sparse::gpu {
namespace {

struct CheckIds {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t i = group.index, id = ids[i];
    const bool good = 0 <= id && id <= max_id;
    if (!good) AtomicMin(&report->bad_position, i);
    if (picks && (picks[i] < 0 || picks[i] >= pickable)) AtomicMin(&report->bad_index, i);
    keys[i] = good ? id : 0;
    positions[i] = i;
  }

  Indices ids;
  int64_t max_id;
  const int32_t* picks;
  int64_t pickable;
  uint64_t* keys;
  int32_t* positions;
  Report* report;
};

struct NameBadId {
  TF_SPARSE_DEVICE void operator()(const Group&) const {
    if (report->bad_position != Report::kNone) report->bad_id = ids[report->bad_position];
  }

  Indices ids;
  Report* report;
};

template <int V>
struct SumWindows {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t begin = group.index << level * kWindowBits;
    const int64_t end = begin + (1 << level * kWindowBits);
    const SortedIds& sorted = merger.sorted;
    if (Refused(sorted.report) || sorted.ids[begin] != sorted.ids[end - 1]) return;
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, merger.width, [&](int64_t column) {
        merger.Sum<V>(begin, end, column, level - 1).Store(merger.WindowSum(level, begin), column);
      });
    });
  }

  Merger merger;
  int level;
};

struct FlagRuns {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    flags[group.index] = StartsRun(sorted, group.index);
  }

  SortedIds sorted;
  int64_t* flags;
};

struct ReportDistinct {
  TF_SPARSE_DEVICE void operator()(const Group&) const {
    sorted.report->distinct = sorted.ordinals[sorted.count - 1];
  }

  SortedIds sorted;
};

template <int V>
struct WriteSums {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const SortedIds& sorted = merger.sorted;
    const int64_t begin = group.index;
    if (Refused(sorted.report) || !StartsRun(sorted, begin)) return;
    const int64_t end = EndOfRun(sorted, begin), place = sorted.ordinals[begin] - 1;
    group.EachLane([&](int lane) {
      if (lane == 0) {
        distinct.Set(place, sorted.ids[begin]);
        counts[place] = end - begin;
      }
      ForColumns<V>(group, lane, merger.width, [&](int64_t column) {
        merger.Sum<V>(begin, end, column).Store(sums + place * merger.width, column);
      });
    });
  }

  Merger merger;
  Indices distinct;
  int64_t* counts;
  float* sums;
};

struct WritePlace {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    if (Refused(sorted.report)) return;
    const int64_t i = group.index, place = sorted.ordinals[i] - 1;
    if (StartsRun(sorted, i)) distinct[place] = sorted.ids[i];
    places[sorted.positions[i]] = place;
  }

  SortedIds sorted;
  int64_t* distinct;
  int32_t* places;
};

}  // namespace

SortedIds Sort(Queue& queue, Indices ids, int64_t count, int64_t max_id, const Gradient& gradient) {
  Report* const report = NewReport(queue);
  uint64_t *const keys = queue.Allocate<uint64_t>(count), *const sorted_keys =
                                                              queue.Allocate<uint64_t>(count);
  int32_t *const positions = queue.Allocate<int32_t>(count), *const sorted_positions =
                                                                 queue.Allocate<int32_t>(count);
  Launch(queue, {count},
         CheckIds{ids, max_id, gradient.picks, gradient.matrices.rows(), keys, positions, report});
  Launch(queue, {1}, NameBadId{ids, report});
  int bits = 1;
  while (max_id >> bits > 0) ++bits;
  SortPairs(queue, keys, positions, count, bits, sorted_keys, sorted_positions);
  return {sorted_keys, sorted_positions, count, report};
}

Merger::Merger(Queue& queue, const SortedIds& sorted, const Gradient& gradient)
    : sorted(sorted),
      rows(queue, gradient.matrices),
      picks(gradient.picks),
      scales(gradient.scales),
      width(gradient.matrices.width),
      window_sums(queue.Allocate<float>(FirstWindow(kLevels + 1) * width)) {
  for (int level = 1; level <= kLevels; ++level) {
    LaunchOnRows(queue, sorted.count >> level * kWindowBits, width, InFours(gradient.matrices),
                 [&](auto v) { return SumWindows<decltype(v)::value>{*this, level}; });
  }
}

void CountDistinct(Queue& queue, SortedIds* ids) {
  int64_t* const ordinals = queue.Allocate<int64_t>(ids->count);
  Launch(queue, {ids->count}, FlagRuns{*ids, ordinals});
  InclusiveSum(queue, ordinals, ids->count);
  ids->ordinals = ordinals;
  Launch(queue, {1}, ReportDistinct{*ids});
}

void WriteMerged(Queue& queue, const SortedIds& ids, const Gradient& gradient, Indices distinct,
                 int64_t* counts, float* sums) {
  const Merger merger(queue, ids, gradient);
  const bool in_fours = InFours(gradient.matrices) && InFours({{{sums, 1}}, merger.width});
  LaunchOnRows(queue, ids.count, merger.width, in_fours, [&](auto v) {
    return WriteSums<decltype(v)::value>{merger, distinct, counts, sums};
  });
}

void WritePlaces(Queue& queue, const SortedIds& ids, int64_t* distinct, int32_t* places) {
  Launch(queue, {ids.count}, WritePlace{ids, distinct, places});
}

}  // namespace tf_sparse::gpu
