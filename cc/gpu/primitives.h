// Sorts and scans: CUB's in runtime.cu, and the standard library's in the tests on the host.
#ifndef TF_SPARSE_CC_GPU_PRIMITIVES_H_
#define TF_SPARSE_CC_GPU_PRIMITIVES_H_

#include <cstdint>

#include "cc/gpu/queue.h"

namespace tf_sparse::gpu {

template <class Key>
struct Pairs {
  Key* keys;
  int32_t* values;
};

// Stable, on the lowest `bits` of keys that are uint32 or uint64. It overwrites both sets of
// arrays, and returns the one that holds the result.
template <class Key>
Pairs<Key> SortPairs(Queue& queue, Pairs<Key> given, Pairs<Key> spare, int64_t count, int bits);

// In place. CUB's scan of 32-bit values spills a register on sm_90.
void InclusiveSum(Queue& queue, int64_t* values, int64_t count);

// One that says nothing is wrong. With `trailing`, the same fill sets that many int32 after it to
// -1.
inline Report* NewReport(Queue& queue, int64_t trailing = 0) {
  const size_t bytes = sizeof(Report) + trailing * sizeof(int32_t);
  void* const report = queue.Allocate<char>(bytes);
  queue.Fill(report, 0xFF, bytes);
  return static_cast<Report*>(report);
}

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_PRIMITIVES_H_
