// Sums each id's gradient rows and hands the sum on while it is still in the L1 cache.
//
// Memory latency bounds this loop: gradient rows are read in no order, and table rows lie far
// apart. Hence all the prefetching; the arithmetic hides behind it.
#ifndef TF_SPARSE_CC_CPU_MERGE_ROWS_H_
#define TF_SPARSE_CC_CPU_MERGE_ROWS_H_

#include <algorithm>
#include <cstdint>
#include <memory>

#include "cc/cpu/lanes.h"
#include "cc/cpu/merge_plan.h"
#include "cc/cpu/sort_ids.h"
#include "cc/cpu/team.h"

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

// One id's merged gradient.
struct MergedRow {
  int64_t id;
  const float* sum;
  int64_t occurrences;
  int64_t span;     // index in the plan
  int64_t ordinal;  // among the distinct ids of that span
};

namespace internal {

// How many rows ahead to prefetch, to keep about as many lines in flight as a core can.
inline int64_t RowsAhead(int64_t width) {
  constexpr int64_t kFloatsAhead = 384;
  return std::clamp<int64_t>(kFloatsAhead / std::max<int64_t>(width, 1), 2, 32);
}

template <int N>
void AddRows(const float* a, const float* b, float* sum, int64_t width) {
  ForEachLanes<N>(0, width, [=](auto lanes, int64_t i) {
    using V = decltype(lanes);
    (V::Load(a + i) + V::Load(b + i)).Store(sum + i);
  });
}

// Reads the gradient rows of entries [begin, end), in order.
class GradientReader {
 public:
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
    const float* sum = Next();
    for (; count > 1; --count, sum = scratch) AddRows<N>(sum, Next(), scratch, width_);
    return sum;
  }

 private:
  void Prefetch(int64_t ahead) const {
    if (ahead < end_ - next_) PrefetchRow(rows_ + next_[ahead].position * width_, width_);
  }

  const float* Next() {
    Prefetch(ahead_);
    return rows_ + (next_++)->position * width_;
  }

  const Entry* next_;
  const Entry* const end_;
  const float* const rows_;
  const int64_t width_, ahead_;
};

template <int N, class Sink>
void MergeSpan(const SortedIds& ids, Span span, int64_t span_index, const float* gradients,
               int64_t width, const Sink sink, float* scratch) {
  GradientReader reader(ids.entries(), span.begin, span.end, gradients, width);
  const Entry* const entries = ids.entries() + span.begin;
  const int64_t size = span.end - span.begin;

  // Where each id's entries start, found without a branch because none could be predicted.
  uint16_t starts[kMaxSpan + 1];
  int64_t distinct = 1;
  starts[0] = 0;
  for (int64_t i = 1; i < size; ++i) {
    starts[distinct] = static_cast<uint16_t>(i);
    distinct += entries[i].key != entries[i - 1].key;
  }
  starts[distinct] = static_cast<uint16_t>(size);

  const auto id_at = [&](int64_t ordinal) { return ids.Id(entries[starts[ordinal]].key); };
  const int64_t ahead = RowsAhead(width);
  for (int64_t i = 0; i < std::min(ahead, distinct); ++i) sink.Prefetch(id_at(i));
  for (int64_t i = 0; i < distinct; ++i) {
    if (i + ahead < distinct) sink.Prefetch(id_at(i + ahead));
    const int64_t count = starts[i + 1] - starts[i];
    sink.template Take<N>({id_at(i), reader.Sum<N>(count, scratch), count, span_index, i});
  }
}

}  // namespace internal

// Calls sink.Take<N>(MergedRow) once for each distinct id, from any of the team's threads, and
// sink.Prefetch(id) a little earlier. `gradients` is [ids.size(), width], in the ids' first order.
template <class Sink>
void MergeRows(const SortedIds& ids, const MergePlan& plan, const float* gradients, int64_t width,
               const Sink& sink, Team& team) {
  const int64_t spans = plan.spans.size(), blocks = plan.blocks.size();
  const std::unique_ptr<float[]> block_sums(new float[blocks * width]);

  const auto sum_block = [&](auto lanes, int64_t index) {
    const Block block = plan.blocks[index];
    float* const out = block_sums.get() + index * width;
    internal::GradientReader reader(ids.entries(), block.begin, block.end, gradients, width);
    const float* sum = reader.Sum<lanes()>(block.end - block.begin, out);
    if (sum != out) std::copy_n(sum, width, out);
  };
  const auto task = [&](int64_t index) {
    if (index >= spans) {
      RunOn(team.isa(), [&](auto lanes) { sum_block(lanes, index - spans); });
    } else if (!plan.spans[index].hot) {
      const std::unique_ptr<float[]> scratch(new float[width]);
      RunOn(team.isa(), [&](auto lanes) {
        internal::MergeSpan<lanes()>(ids, plan.spans[index], index, gradients, width, sink,
                                     scratch.get());
      });
    }
  };
  if (plan.worth_threads) {
    team.ForEach(spans + blocks, task);
  } else {
    for (int64_t i = 0; i < spans + blocks; ++i) task(i);
  }

  // What is left is about one row in kBlock.
  RunOn(team.isa(), [&](auto lanes) {
    for (int64_t index = 0; index < spans; ++index) {
      const Span span = plan.spans[index];
      if (!span.hot) continue;
      const int64_t count = span.end - span.begin;
      float* const sum = block_sums.get() + span.first_block * width;
      for (int64_t block = 1; block * kBlock < count; ++block) {
        internal::AddRows<lanes()>(sum, sum + block * width, sum, width);
      }
      sink.template Take<lanes()>({ids.Id(ids.entries()[span.begin].key), sum, count, index, 0});
    }
  });
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_MERGE_ROWS_H_
