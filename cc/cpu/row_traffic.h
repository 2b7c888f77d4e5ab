// Counts the distinct rows that updates bring to one shard of fixed tables.
//
// An update has sorted its ids already, so this takes one pass over them and none over the table.
#ifndef TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_
#define TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_

#include <algorithm>
#include <cstdint>
#include <map>

#include "cc/cpu/pages.h"
#include "cc/cpu/sort_ids.h"

namespace tf_sparse {

class RowTraffic {
 public:
  struct Totals {
    int64_t updates = 0, distinct = 0;  // the latter summed over the updates
  };

  // Begins to count for each of so many rows how many updates have it, or with 0 stops.
  void CountEachOf(int64_t rows) {
    if (rows == rows_) return;
    by_row_ = rows > 0 ? MakePages<uint32_t>(rows) : nullptr;
    rows_ = rows;
  }

  // Counts an update for the table that has the rows [first, end), below 2^31. Without `ids`, the
  // update is dense.
  void Add(int64_t first, int64_t end, const SortedIds* ids) {
    Totals& totals = by_table_[first];
    ++totals.updates;
    if (ids == nullptr) {
      totals.distinct += end - first;
      for (int64_t row = first; row < std::min(end, rows_); ++row) Raise(row);
      return;
    }
    const auto first_from = [ids](int64_t row) {
      return std::partition_point(ids->entries(), ids->entries() + ids->size(),
                                  [row](const Entry& entry) { return entry.key < row; });
    };
    const Entry* const entries = first_from(first);
    const int32_t count = first_from(end) - entries;
    int32_t distinct = count > 0;
    for (int32_t i = 1; i < count; ++i) distinct += entries[i].key != entries[i - 1].key;
    totals.distinct += distinct;
    constexpr int32_t kAhead = 16;
    for (int32_t i = 0; end <= rows_ && i < count; ++i) {
      if (kAhead < count - i) __builtin_prefetch(&by_row_[entries[i + kAhead].key], 1);
      if (i == 0 || entries[i].key != entries[i - 1].key) Raise(entries[i].key);
    }
  }

  Totals OfTable(int64_t first) const {
    const auto found = by_table_.find(first);
    return found == by_table_.end() ? Totals() : found->second;
  }

  int64_t OfRow(int64_t row) const { return row < rows_ ? by_row_[row] : 0; }

 private:
  void Raise(int64_t row) { by_row_[row] += by_row_[row] < UINT32_MAX; }

  std::map<int64_t, Totals> by_table_;  // by its first row
  Pages<uint32_t> by_row_;
  int64_t rows_ = 0;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_
