// Counts the distinct rows that updates bring to one shard of fixed tables.
//
// An update has sorted its ids already, so this takes one pass over them and none over the table.
#ifndef TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_
#define TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>

#include "cc/cpu/pages.h"
#include "cc/cpu/sort_ids.h"

namespace tf_sparse {

// How many updates have had each row. They take memory only where a row has been in one.
struct RowCounts {
  explicit RowCounts(int64_t rows) : rows(rows), values(MakePages<uint32_t>(rows)) {}

  void Raise(int64_t row) { values[row] += values[row] < UINT32_MAX; }

  const int64_t rows;
  const Pages<uint32_t> values;
};

class RowTraffic {
 public:
  struct Totals {
    int64_t updates = 0, distinct = 0;  // the latter summed over the updates
  };

  // Counts an update for the table that has the rows [first, end), below 2^31. Without `ids`, the
  // update is dense. If there are `counts`, it raises that of each of its rows.
  void Add(int64_t first, int64_t end, const SortedIds* ids, RowCounts* counts) {
    if (counts != nullptr && end > counts->rows) counts = nullptr;
    Totals& totals = by_table_[first];
    ++totals.updates;
    if (ids == nullptr) {
      totals.distinct += end - first;
      for (int64_t row = first; counts && row < end; ++row) counts->Raise(row);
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
    for (int32_t i = 0; counts && i < count; ++i) {
      if (kAhead < count - i) __builtin_prefetch(&counts->values[entries[i + kAhead].key], 1);
      if (i == 0 || entries[i].key != entries[i - 1].key) counts->Raise(entries[i].key);
    }
  }

  Totals OfTable(int64_t first) const {
    const auto found = by_table_.find(first);
    return found == by_table_.end() ? Totals() : found->second;
  }

  std::weak_ptr<RowCounts> by_row;  // they belong to whoever wants them

 private:
  std::map<int64_t, Totals> by_table_;  // by its first row
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_ROW_TRAFFIC_H_
