// Moves parts of rows between a half-precision table and float32.
#ifndef TF_SPARSE_CC_CPU_HALF_ROWS_H_
#define TF_SPARSE_CC_CPU_HALF_ROWS_H_

#include <cstdint>

#include "cc/core/step.h"
#include "cc/cpu/isa.h"

namespace tf_sparse {

// Both convert `count` elements of `row`, from `column` on.
void WidenRow(const TableView& table, int64_t row, int64_t column, int64_t count, float* to,
              Isa isa);
void NarrowRow(const TableView& table, int64_t row, int64_t column, int64_t count,
               const float* from, Isa isa);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_HALF_ROWS_H_
