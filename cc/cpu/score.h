// Multiplies rows by their queries where they lie, with no matrix of the gathered rows.
#ifndef TF_SPARSE_CC_CPU_SCORE_H_
#define TF_SPARSE_CC_CPU_SCORE_H_

#include <cstdint>

#include "cc/cpu/stacked_rows.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// Sets scores[i] to the dot product of table[rows[i]] and queries[picks[i]]. The queries are
// float32, and as wide as the table.
//
// Returns false, and writes nothing, if a row or a pick is out of range.
template <class Index>
bool Score(const StackedRows& table, const Index* rows, Matrix queries, const int32_t* picks,
           int64_t count, float* scores, Team& team);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_SCORE_H_
