// Cuts sorted ids into tasks for threads.
#ifndef TF_SPARSE_CC_CPU_MERGE_PLAN_H_
#define TF_SPARSE_CC_CPU_MERGE_PLAN_H_

#include <cstdint>
#include <vector>

#include "cc/cpu/sort_ids.h"

namespace tf_sparse {

// An id that occurs more often than this is hot. Its gradients are summed in blocks of this many,
// on any threads, and then the blocks are summed. The order of additions thus depends on the id's
// own occurrences alone: not on the thread count, the other ids or the sharding.
inline constexpr int64_t kBlock = 256;

// The most entries that a span holds, unless it is a hot id's.
inline constexpr int64_t kMaxSpan = 2048 + kBlock;

// Sorted entries [begin, end): all those of one hot id, or all those of some ids that are not.
struct Span {
  int64_t begin, end;
  bool hot;
  int64_t first_block;  // if hot
};

struct Block {
  int64_t begin, end;
};

struct MergePlan {
  MergePlan(const SortedIds& ids, int64_t width);

  std::vector<Span> spans;  // in order, covering every entry
  std::vector<Block> blocks;
  // Each span that is not hot as its index, and each block as ~index. In the order of the entries,
  // because neighbouring ids tend to share gradient rows.
  std::vector<int64_t> tasks;
  bool worth_threads;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_MERGE_PLAN_H_
