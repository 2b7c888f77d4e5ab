// Merges gradient rows into one row for each distinct id.
#ifndef TF_SPARSE_CC_CPU_DEDUPLICATE_H_
#define TF_SPARSE_CC_CPU_DEDUPLICATE_H_

#include <cstdint>
#include <vector>

#include "cc/cpu/gradient_reader.h"
#include "cc/cpu/merge_plan.h"
#include "cc/cpu/sort_ids.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// Counts the distinct ids and then writes them, so that the caller can allocate outputs in between.
class Deduplicator {
 public:
  // `ids` must outlive this object.
  Deduplicator(const SortedIds& ids, int64_t width);

  int64_t distinct() const { return first_output_.back(); }

  // Writes distinct() ascending ids, how often each occurs, and the sum of its rows.
  template <class Index>
  void Write(const Gradient& gradient, Index* ids, int64_t* counts, float* sums, Team& team) const;

  // Writes distinct() ascending ids, and for each given id its place among them.
  void WritePlaces(int64_t* ids, int32_t* places, Team& team) const;

 private:
  const SortedIds& ids_;
  const int64_t width_;
  const MergePlan plan_;
  std::vector<int64_t> first_output_;  // of each span, and then the total
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_DEDUPLICATE_H_
