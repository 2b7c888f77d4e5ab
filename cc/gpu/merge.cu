// Checks, sorts, counts and de-duplicates ids.

#include "cc/gpu/merge.h"
#include "cc/gpu/primitives.h"

namespace tf_sparse::gpu {
namespace {

// Scales are found by position, so with them the positions go through the sort.
bool SortsPicks(const Gradient& gradient) { return gradient.picks && !gradient.scales; }

template <class Key>
struct CheckIds {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t i = group.index, id = ids[i];
    const bool good = 0 <= id && id <= max_id;
    if (!good) {
      const uint64_t position = i << 32, bits = id;
      AtomicMin(&report->bad_position, i);
      AtomicMin(&report->bad_id_halves[0], position | (bits & UINT32_MAX));
      AtomicMin(&report->bad_id_halves[1], position | bits >> 32);
    }
    const int32_t pick = picks ? picks[i] : 0;
    if (picks && (pick < 0 || pick >= pickable)) AtomicMin(&report->bad_index, i);
    pairs.keys[i] = good ? id : 0;
    pairs.values[i] = sorts_picks ? pick : i;
  }

  Indices ids;
  int64_t max_id;
  const int32_t* picks;
  int64_t pickable;
  bool sorts_picks;
  Pairs<Key> pairs;
  Report* report;
};

template <class Key>
SortedIds SortAs(Queue& queue, Indices ids, int64_t count, int64_t max_id,
                 const Gradient& gradient) {
  Report* const report = NewReport(queue);
  const Pairs<Key> given{queue.Allocate<Key>(count), queue.Allocate<int32_t>(count)};
  const Pairs<Key> spare{queue.Allocate<Key>(count), queue.Allocate<int32_t>(count)};
  Launch(queue, {count},
         CheckIds<Key>{ids, max_id, gradient.picks, gradient.matrices.rows(), SortsPicks(gradient),
                       given, report});
  int bits = 1;
  while (max_id >> bits > 0) ++bits;
  const Pairs<Key> sorted = SortPairs(queue, given, spare, count, bits);
  return {{sorted.keys, sizeof(Key) == 8}, sorted.values, count, report};
}

// A window has 32 terms: gradient rows at level 1, and above it the sums of the level below.
template <int V>
struct SumWindows {
  // So many terms are loaded before the first is added. One by one, each would wait for memory.
  static constexpr int kTogether = 4;

  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t begin = group.index << level * kWindowBits;
    const int64_t end = begin + (1 << level * kWindowBits);
    const SortedIds& sorted = merger.sorted;
    if (Refused(sorted.report) || sorted.ids[begin] != sorted.ids[end - 1]) return;
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, merger.width, [&](int64_t column) {
        Floats<V> sum = {};
        for (int first = 0; first < 1 << kWindowBits; first += kTogether) {
          if (level == 1) {
            AddRows(sum, sorted.origins + begin + first, column);
          } else {
            AddSums(sum, merger.WindowSum(level - 1, begin) + first * merger.width, column);
          }
        }
        sum.Store(merger.WindowSum(level, begin), column);
      });
    });
  }

  TF_SPARSE_DEVICE void AddRows(Floats<V>& sum, const int32_t* origins, int64_t column) const {
    int32_t origin[kTogether];
    const char* rows[kTogether];
    Floats<V> terms[kTogether];
    for (int k = 0; k < kTogether; ++k) origin[k] = origins[k];
    for (int k = 0; k < kTogether; ++k) rows[k] = merger.RowOf(origin[k]);
    for (int k = 0; k < kTogether; ++k) terms[k] = Floats<V>::Load(rows[k], column);
    for (int k = 0; k < kTogether; ++k) AddScaled(sum, terms[k], merger.ScaleOf(origin[k]));
  }

  TF_SPARSE_DEVICE void AddSums(Floats<V>& sum, const float* sums, int64_t column) const {
    Floats<V> terms[kTogether];
    for (int k = 0; k < kTogether; ++k) terms[k] = Floats<V>::Load(sums + k * merger.width, column);
    for (int k = 0; k < kTogether; ++k) AddScaled(sum, terms[k], 1);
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
    places[sorted.origins[i]] = place;
  }

  SortedIds sorted;
  int64_t* distinct;
  int32_t* places;
};

}  // namespace

SortedIds Sort(Queue& queue, Indices ids, int64_t count, int64_t max_id, const Gradient& gradient) {
  if (!ids.wide) max_id = std::min<int64_t>(max_id, INT32_MAX);
  return max_id <= UINT32_MAX ? SortAs<uint32_t>(queue, ids, count, max_id, gradient)
                              : SortAs<uint64_t>(queue, ids, count, max_id, gradient);
}

Merger::Merger(Queue& queue, const SortedIds& sorted, const Gradient& gradient)
    : sorted(sorted),
      rows(queue, gradient.matrices),
      picks(SortsPicks(gradient) ? nullptr : gradient.picks),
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
