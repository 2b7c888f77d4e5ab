// Applies an update rule on the CPU. Callers have checked every shape and id.
#ifndef TF_SPARSE_CC_CPU_APPLY_H_
#define TF_SPARSE_CC_CPU_APPLY_H_

#include "cc/core/rules.h"
#include "cc/core/step.h"
#include "cc/cpu/gradient_reader.h"
#include "cc/cpu/sort_ids.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// Updates the rows that `ids` names, each once.
void ApplyRows(const AnyRule& rule, const Prologue& prologue, const TableView& table,
               const SortedIds& ids, const Gradient& gradient, Duplicates duplicates, Team& team);

// Updates every row. `gradient` is [table.rows, table.width].
void ApplyDense(const AnyRule& rule, const Prologue& prologue, const TableView& table,
                const float* gradient, Team& team);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_APPLY_H_
