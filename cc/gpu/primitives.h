// Sorts and scans: CUB's in runtime.cu, and the standard library's in the tests on the host.
#ifndef TF_SPARSE_CC_GPU_PRIMITIVES_H_
#define TF_SPARSE_CC_GPU_PRIMITIVES_H_

#include <cstdint>

#include "cc/gpu/queue.h"

namespace tf_sparse::gpu {

// Stable, on the keys' lowest `bits`.
void SortPairs(Queue& queue, const uint64_t* keys, const int32_t* values, int64_t count, int bits,
               uint64_t* sorted_keys, int32_t* sorted_values);

// In place. CUB's scan of 32-bit values spills a register on sm_90.
void InclusiveSum(Queue& queue, int64_t* values, int64_t count);

// One that says nothing is wrong.
inline Report* NewReport(Queue& queue) {
  Report* const report = queue.Allocate<Report>(1);
  queue.Fill(report, 0xFF, sizeof(Report));
  return report;
}

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_PRIMITIVES_H_
