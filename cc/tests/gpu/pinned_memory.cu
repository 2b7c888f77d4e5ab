// The tests' arrays are in pinned host memory, which a kernel reaches over the bus. Managed memory
// would serve too, but it can hang a card.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>

#include "cc/tests/check.h"
#include "cc/tests/gpu/memory.h"

namespace tf_sparse::gpu {

std::shared_ptr<void> SharedMemory(size_t bytes) {
  // Waiting first reports an earlier kernel's fault near its cause.
  cudaError_t result = cudaDeviceSynchronize();
  void* memory = nullptr;
  if (result == cudaSuccess) result = cudaMallocHost(&memory, std::max<size_t>(bytes, 1));
  if (result != cudaSuccess) std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(result));
  CHECK(result == cudaSuccess);
  std::memset(memory, 0x7E, bytes);
  return {memory, cudaFreeHost};
}

}  // namespace tf_sparse::gpu
