#include "cc/cpu/deduplicate.h"

#include "cc/cpu/lanes.h"
#include "cc/cpu/merge_rows.h"

namespace tf_sparse {
namespace {

template <class Index>
struct CopySink {
  static constexpr bool kMayTakeColumns = false;
  static constexpr int kArrays = 1;

  void Prefetch(int64_t) const {}

  template <int N>
  void Take(const MergedRow& row) const {
    const int64_t output = first_output[row.span] + row.ordinal;
    ids[output] = static_cast<Index>(row.id);
    counts[output] = row.occurrences;
    ForEachLanes<N>(0, width, [&](auto lanes, int64_t i) {
      decltype(lanes)::Load(row.sum + i).Store(sums + output * width + i);
    });
  }

  const int64_t* first_output;
  int64_t width;
  Index* ids;
  int64_t* counts;
  float* sums;
};

}  // namespace

Deduplicator::Deduplicator(const SortedIds& ids, int64_t width)
    : ids_(ids), width_(width), plan_(ids, width), first_output_{0} {
  const Entry* const entries = ids.entries();
  for (const Span& span : plan_.spans) {
    int64_t distinct = 1;
    if (!span.hot) {
      for (int64_t i = span.begin + 1; i < span.end; ++i) {
        distinct += entries[i].key != entries[i - 1].key;
      }
    }
    first_output_.push_back(first_output_.back() + distinct);
  }
}

template <class Index>
void Deduplicator::Write(const Gradient& gradient, Index* ids, int64_t* counts, float* sums,
                         Team& team) const {
  const CopySink<Index> sink{first_output_.data(), width_, ids, counts, sums};
  MergeRows(ids_, plan_, gradient, sink, team);
}

void Deduplicator::WritePlaces(int64_t* ids, int32_t* places, Team& team) const {
  team.ForEachIf(plan_.worth_threads, plan_.spans.size(), [&](int64_t index) {
    const Span span = plan_.spans[index];
    const Entry* const entries = ids_.entries();
    int64_t place = first_output_[index];
    for (int64_t i = span.begin; i < span.end; ++i) {
      place += i > span.begin && entries[i].key != entries[i - 1].key;
      ids[place] = ids_.Id(entries[i].key);
      places[entries[i].position] = place;
    }
  });
}

template void Deduplicator::Write(const Gradient&, int32_t*, int64_t*, float*, Team&) const;
template void Deduplicator::Write(const Gradient&, int64_t*, int64_t*, float*, Team&) const;

}  // namespace tf_sparse
