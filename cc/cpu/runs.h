// Finds where runs of equal keys start.
#ifndef TF_SPARSE_CC_CPU_RUNS_H_
#define TF_SPARSE_CC_CPU_RUNS_H_

#include <cstdint>

namespace tf_sparse {

// Writes the start of each run among key(0), ..., key(count - 1), and then `count`, which is at
// most count + 1 values. Returns the number of runs.
//
// There is no branch, because none could be predicted. Keys are read a batch ahead of the writes,
// which matters where a load may not pass a store, as under some defences against Spectre.
template <class Key, class Position>
int64_t FindRuns(const Key& key, int64_t count, Position* starts) {
  constexpr int kBatch = 8;
  int64_t runs = count > 0, i = 1;
  starts[0] = 0;
  for (; i + kBatch <= count; i += kBatch) {
    uint32_t differs = 0;
    for (int k = 0; k < kBatch; ++k) differs |= uint32_t{key(i + k) != key(i + k - 1)} << k;
    for (int k = 0; k < kBatch; ++k) {
      starts[runs] = static_cast<Position>(i + k);
      runs += differs >> k & 1;
    }
  }
  for (; i < count; ++i) {
    starts[runs] = static_cast<Position>(i);
    runs += key(i) != key(i - 1);
  }
  starts[runs] = static_cast<Position>(count);
  return runs;
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_RUNS_H_
