// The rows of a table that one task of a lookup reads.
#ifndef TF_SPARSE_CC_CPU_ROW_ADDRESSES_H_
#define TF_SPARSE_CC_CPU_ROW_ADDRESSES_H_

#include <algorithm>
#include <cstdint>

#include "cc/cpu/buffers.h"
#include "cc/cpu/isa.h"
#include "cc/cpu/stacked_rows.h"
#include "cc/cpu/sum_rows.h"

namespace tf_sparse {

// How many rows one task reads. A row costs at least a cache line.
inline int64_t RowsInTask(int64_t width) {
  constexpr int64_t kTaskFloats = 1 << 17, kLineFloats = kLineBytes / sizeof(float);
  return std::max<int64_t>(kTaskFloats / std::max(width, kLineFloats), 1);
}

// Under skew most of a table's rows are in a cache, so it takes more rows ahead to keep as many
// misses in flight.
inline int64_t TableRowsAhead(int64_t width) { return 3 * RowsAhead(width); }

// Finds some rows, of which there must be at least one, and prefetches the first few.
class RowAddresses {
 public:
  template <class Index>
  RowAddresses(const StackedRows& table, const Index* rows, int64_t count, Isa isa)
      : ahead_(TableRowsAhead(table.width())), addresses_(MakeBuffer<const void*>(count + ahead_)) {
    RunOn(isa, [&](auto) { table.Find(rows, count, addresses_.get()); });
    std::fill_n(&addresses_[count], ahead_, addresses_[count - 1]);
    for (int64_t i = 0; i < ahead_; ++i) PrefetchBytes(addresses_[i], table.view().row_bytes);
  }

  const void* const* now() const { return addresses_.get(); }
  // For each row, the one to prefetch while it is read.
  const void* const* later() const { return addresses_.get() + ahead_; }

 private:
  const int64_t ahead_;
  const Buffer<const void*> addresses_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_ROW_ADDRESSES_H_
