// Sums each id's gradient rows and hands the sum on while it is still in the L1 cache.
//
// Memory latency bounds this loop: gradient rows are read in no order, and table rows lie far
// apart. Hence all the prefetching; the arithmetic hides behind it.
#ifndef TF_SPARSE_CC_CPU_MERGE_ROWS_H_
#define TF_SPARSE_CC_CPU_MERGE_ROWS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "cc/cpu/buffers.h"
#include "cc/cpu/gradient_reader.h"
#include "cc/cpu/lanes.h"
#include "cc/cpu/merge_plan.h"
#include "cc/cpu/runs.h"
#include "cc/cpu/sort_ids.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// One id's merged gradient.
struct MergedRow {
  int64_t id;
  const float* sum;
  int64_t occurrences;
  int64_t span;     // index in the plan
  int64_t ordinal;  // among the distinct ids of that span
  // An id whose turn comes soon. Prefetching its rows a line at a time, between the arithmetic on
  // this one's, keeps the memory system busy; a burst of prefetches stalls the arithmetic.
  int64_t later_id;
};

// Several ids' merged gradients in a table of width 1, where a vector must run across the rows.
struct MergedColumn {
  static constexpr int64_t kMost = 64;

  int64_t size, ids[kMost];
  float sums[kMost];
};

namespace internal {

// A row of scratch for each task that can run at once. They are allocated before the first task,
// so that running out of memory cannot leave an update half done.
class ScratchRows {
 public:
  ScratchRows(int threads, int64_t width)
      : stride_((width / kLineFloats + 2) * kLineFloats),
        floats_(MakeBuffer<float>(threads * stride_)),
        taken_(threads) {}

  template <class Use>
  void With(const Use& use) {
    size_t i = 0;
    while (taken_[i].exchange(true)) i = (i + 1) % taken_.size();
    use(&floats_[i * stride_]);
    taken_[i] = false;
  }

 private:
  static constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

  const int64_t stride_;  // no two rows share a cache line
  const Buffer<float> floats_;
  std::vector<std::atomic<bool>> taken_;
};

template <int N, class Sink>
void MergeSpan(const SortedIds& ids, Span span, int64_t span_index, const GradientReader& reader,
               int64_t width, const Sink sink, float* scratch) {
  const Entry* const entries = ids.entries() + span.begin;
  const int64_t size = span.end - span.begin;

  uint16_t starts[kMaxSpan + 1];
  const int64_t distinct = FindRuns([entries](int64_t i) { return entries[i].key; }, size, starts);

  const auto id_at = [&](int64_t ordinal) { return ids.Id(entries[starts[ordinal]].key); };
  if constexpr (Sink::kMayTakeColumns) {
    if (sink.TakesColumns()) {
      for (int64_t first = 0; first < distinct; first += MergedColumn::kMost) {
        MergedColumn column;
        column.size = std::min(distinct - first, MergedColumn::kMost);
        for (int64_t i = 0; i < column.size; ++i) {
          sink.PrefetchScalars(column.ids[i] = id_at(first + i));
          column.sums[i] = reader.SumOfScalars(starts[first + i], starts[first + i + 1]);
        }
        sink.template TakeColumn<N>(column);
      }
      return;
    }
  }
  const int64_t ahead = RowsAhead(width) * (Sink::kArrays == 1 ? 2 : 1);
  for (int64_t i = 0; i < std::min(ahead, distinct); ++i) sink.Prefetch(id_at(i));
  for (int64_t i = 0; i < distinct; ++i) {
    const int64_t later_id = id_at(std::min(i + ahead, distinct - 1));
    const float* const sum = reader.Sum(starts[i], starts[i + 1], scratch);
    sink.template Take<N>({id_at(i), sum, starts[i + 1] - starts[i], span_index, i, later_id});
  }
}

}  // namespace internal

// Calls sink.Take<N>(MergedRow) once for each distinct id, from any of the team's threads, and
// sink.Prefetch(id) for those that no `later_id` announces. Sink::kArrays says how many
// arrays of rows it visits. A sink that TakesColumns() gets most ids through TakeColumn<N> instead.
template <class Sink>
void MergeRows(const SortedIds& ids, const MergePlan& plan, const Gradient& gradient,
               const Sink& sink, Team& team) {
  const int64_t spans = plan.spans.size(), width = gradient.rows.width();
  const Buffer<float> block_sums = MakeBuffer<float>(plan.blocks.size() * width);
  internal::ScratchRows scratch(plan.worth_threads ? team.threads() : 1, width);
  const auto reader_of = [&](auto part) {
    return GradientReader(ids.entries() + part.begin, part.end - part.begin, gradient, team.isa());
  };
  team.ForEachIf(plan.worth_threads, plan.tasks.size(), [&](int64_t task) {
    const int64_t index = plan.tasks[task];
    if (index < 0) {
      const Block block = plan.blocks[~index];
      return reader_of(block).Write(0, block.end - block.begin, &block_sums[~index * width]);
    }
    const GradientReader reader = reader_of(plan.spans[index]);
    scratch.With([&](float* row) {
      RunOn(team.isa(), [&](auto lanes) {
        internal::MergeSpan<lanes()>(ids, plan.spans[index], index, reader, width, sink, row);
      });
    });
  });

  // What is left is about one row in kBlock.
  RunOn(team.isa(), [&](auto lanes) {
    for (int64_t index = 0; index < spans; ++index) {
      const Span span = plan.spans[index];
      if (!span.hot) continue;
      const int64_t count = span.end - span.begin;
      float* const sum = block_sums.get() + span.first_block * width;
      for (int64_t block = 1; block * kBlock < count; ++block) {
        for (int64_t i = 0; i < width; ++i) sum[i] += sum[block * width + i];
      }
      const int64_t id = ids.Id(ids.entries()[span.begin].key);
      sink.template Take<lanes()>({id, sum, count, index, 0, id});
    }
  });
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_MERGE_ROWS_H_
