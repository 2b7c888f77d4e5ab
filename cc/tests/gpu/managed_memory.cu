#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>

#include "cc/tests/check.h"
#include "cc/tests/gpu/memory.h"

namespace tf_sparse::gpu {

std::shared_ptr<void> SharedMemory(size_t bytes) {
  // Some systems forbid the host any managed memory while a kernel runs.
  cudaError_t result = cudaDeviceSynchronize();
  void* memory = nullptr;
  if (result == cudaSuccess) result = cudaMallocManaged(&memory, std::max<size_t>(bytes, 1));
  if (result != cudaSuccess) std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(result));
  CHECK(result == cudaSuccess);
  std::memset(memory, 0x7E, bytes);
  return {memory, cudaFree};
}

}  // namespace tf_sparse::gpu
