// The row that a key starts with: a function of the table's seed and the key alone.
#ifndef TF_SPARSE_CC_CPU_INITIAL_ROWS_H_
#define TF_SPARSE_CC_CPU_INITIAL_ROWS_H_

#include <cstdint>

#include "cc/core/storage.h"
#include "cc/cpu/isa.h"

namespace tf_sparse {

enum class Distribution { kConstant, kUniform, kNormal, kTruncatedNormal };

struct Initializer {
  // Writes `width` elements. Half precision is rounded to the nearest.
  void Write(uint64_t seed, int64_t key, Storage storage, int64_t width, Isa isa, void* row) const;

  Distribution distribution = Distribution::kConstant;
  float first = 0, second = 0;  // the value, the two limits, or the mean and the deviation
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_INITIAL_ROWS_H_
