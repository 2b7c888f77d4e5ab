#ifndef TF_SPARSE_CC_TESTS_GPU_HOST_RUNTIME_H_
#define TF_SPARSE_CC_TESTS_GPU_HOST_RUNTIME_H_

#include <cstddef>

namespace tf_sparse::gpu {

// If it is set, Queue::Copy calls it.
inline void (*before_copy)(void* to, const void* from, size_t bytes) = nullptr;

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_TESTS_GPU_HOST_RUNTIME_H_
