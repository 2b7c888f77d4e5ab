// Memory that both the kernels and the test can use: host_runtime.cc or pinned_memory.cu.
#ifndef TF_SPARSE_CC_TESTS_GPU_MEMORY_H_
#define TF_SPARSE_CC_TESTS_GPU_MEMORY_H_

#include <cstddef>
#include <memory>

namespace tf_sparse::gpu {

// Exactly that much, so that a sanitizer sees any overrun, and full of rubbish.
std::shared_ptr<void> SharedMemory(size_t bytes);

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_TESTS_GPU_MEMORY_H_
