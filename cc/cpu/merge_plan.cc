#include "cc/cpu/merge_plan.h"

#include <algorithm>

namespace tf_sparse {
namespace {

// Gradient floats in a span: long enough to hide the start of its prefetching, short enough that
// threads finish together.
constexpr int64_t kSpanFloats = 1 << 16;
constexpr int64_t kMinFloatsForThreads = 1 << 17;
// A row costs at least a cache line.
constexpr int64_t kLineFloats = 16;

bool KeyLess(const Entry& a, const Entry& b) { return a.key < b.key; }

}  // namespace

MergePlan::MergePlan(const SortedIds& ids, int64_t width) {
  const Entry* const entries = ids.entries();
  const int64_t size = ids.size();
  const int64_t row_cost = std::max(width, kLineFloats);
  const int64_t span_length = std::clamp<int64_t>(kSpanFloats / row_cost, 1, kMaxSpan - kBlock);
  worth_threads = size >= kMinFloatsForThreads / row_cost;

  int64_t planned = 0;
  const auto add_ordinary_spans = [&](int64_t limit) {
    while (planned < limit) {
      int64_t end = std::min(planned + span_length, limit);
      while (end < limit && entries[end].key == entries[end - 1].key) ++end;
      tasks.push_back(spans.size());
      spans.push_back({planned, end, false, 0});
      planned = end;
    }
  };

  // A hot id covers two neighbouring samples at this stride, so most entries need no look.
  constexpr int64_t kStride = kBlock / 2;
  for (int64_t i = 0; i + kStride < size; i += kStride) {
    if (i < planned || entries[i].key != entries[i + kStride].key) continue;
    const Entry* const earliest = entries + std::max(i - kStride, planned);
    const int64_t begin = std::lower_bound(earliest, entries + i, entries[i], KeyLess) - entries;
    const int64_t end =
        std::upper_bound(entries + i, entries + size, entries[i], KeyLess) - entries;
    if (end - begin <= kBlock) continue;
    add_ordinary_spans(begin);
    spans.push_back({begin, end, true, static_cast<int64_t>(blocks.size())});
    for (int64_t at = begin; at < end; at += kBlock) {
      tasks.push_back(~static_cast<int64_t>(blocks.size()));
      blocks.push_back({at, std::min(at + kBlock, end)});
    }
    planned = end;
  }
  add_ordinary_spans(size);
}

}  // namespace tf_sparse
