// Checks ids and brings equal ones together.
#ifndef TF_SPARSE_CC_CPU_SORT_IDS_H_
#define TF_SPARSE_CC_CPU_SORT_IDS_H_

#include <cstdint>
#include <limits>
#include <vector>

#include "cc/cpu/buffers.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// The most ids in one gradient: positions are kept in 32 bits, which halves the sort's traffic.
inline constexpr int64_t kMaxIds = std::numeric_limits<int32_t>::max();

struct Entry {
  uint32_t key;       // equal for equal ids and in their order; see SortedIds::Id
  uint32_t position;  // in the unsorted ids
};

// Entries in order of id and, within an id, of position.
class SortedIds {
 public:
  // Sorts ids[0, count), with count <= kMaxIds, if all are in [0, max_id]. Returns -1 then, and
  // otherwise the position of the first that is not.
  //
  // `cuts` are ascending positions at which the ids may pass from one stacked table to the next.
  // Where they do, each table's are sorted apart: within a cache, and on its own bits alone.
  // With `labels`, an entry holds labels[position] in place of its position.
  template <class Index>
  int64_t Sort(const Index* ids, int64_t count, int64_t max_id, Team& team,
               const std::vector<int64_t>& cuts = {}, const int32_t* labels = nullptr);

  const Entry* entries() const { return entries_.get(); }
  int64_t size() const { return size_; }
  int64_t Id(uint32_t key) const { return wide_ids_.empty() ? key : wide_ids_[key]; }

 private:
  template <class Index>
  void SortWide(const Index* ids, const int32_t* labels);

  Buffer<Entry> entries_;
  int64_t size_ = 0;
  // The distinct ids, if one needs more than 32 bits. Keys are then indices into this.
  std::vector<int64_t> wide_ids_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_SORT_IDS_H_
