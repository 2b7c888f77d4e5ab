// Gathers rows and sums them by bag, with no matrix of all the gathered rows in between.
#ifndef TF_SPARSE_CC_CPU_POOL_H_
#define TF_SPARSE_CC_CPU_POOL_H_

#include <cstdint>

#include "cc/cpu/stacked_rows.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// Sets each row b of `sums` to the sum of scales[i] * table[rows[i]] over the i with bags[i] == b,
// in the order of i and in blocks of kBagBlock. Null `scales` are ones, and null `bags` put i alone
// in bag i.
//
// Returns false, with `sums` undefined, if a row or bag is out of range or the bags descend.
template <class Index>
bool Pool(const StackedRows& table, const Index* rows, const int32_t* bags, const float* scales,
          int64_t count, const StackedRows& sums, Team& team);

// Whether values[0, count) are first, first + 1, first + 2 and so on.
bool CountsUp(const int32_t* values, int64_t count, int64_t first, Isa isa);

// Whether all of values[0, count) are in [0, limit).
template <class Index>
bool AllBelow(const Index* values, int64_t count, int64_t limit, Team& team);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_POOL_H_
