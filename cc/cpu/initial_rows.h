// The row that a key starts with: a function of the table's seed and the key alone.
#ifndef TF_SPARSE_CC_CPU_INITIAL_ROWS_H_
#define TF_SPARSE_CC_CPU_INITIAL_ROWS_H_

#include <cstdint>

#include "cc/core/initializer.h"
#include "cc/core/storage.h"
#include "cc/cpu/isa.h"
#include "cc/cpu/keys.h"

namespace tf_sparse {

// The hash that a key's initial row is drawn from. It must never change.
inline uint64_t InitialHash(uint64_t seed, int64_t key) {
  return Scramble(Scramble(seed + kGolden) ^ Scramble(key));
}

// The kKnots values that Initializer::ToNormal takes.
const float* NormalKnots();

// Writes `width` elements. Half precision is rounded to the nearest.
void WriteInitialRow(const Initializer& initializer, uint64_t hash, Storage storage, int64_t width,
                     Isa isa, void* row);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_INITIAL_ROWS_H_
