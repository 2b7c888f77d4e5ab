// Launches a kernel on the GPU or, when the compiler is not nvcc, runs its whole grid on the host.
//
// A kernel is a struct with operator()(Group). A group is up to a warp of threads that work on one
// row. Threads share nothing but through Group's methods, and groups nothing but AtomicMin. That is
// why the same source can be tested without a GPU.
#ifndef TF_SPARSE_CC_GPU_GRID_H_
#define TF_SPARSE_CC_GPU_GRID_H_

#include <algorithm>
#include <cstdint>

#include "cc/core/scalar.h"
#include "cc/gpu/queue.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define TF_SPARSE_DEVICE __device__ __forceinline__
#else
#include <numeric>
#include <random>
#include <typeinfo>
#include <vector>
#define TF_SPARSE_DEVICE inline
#endif

namespace tf_sparse::gpu {

inline constexpr int kWarp = 32, kBlockThreads = 256;

struct Grid {
  // A group for each row, with about a thread for each of its `units`.
  static Grid ForRows(int64_t rows, int64_t units) {
    int lane_bits = 0;
    while ((1 << lane_bits) < std::min<int64_t>(units, kWarp)) ++lane_bits;
    return {rows, lane_bits};
  }
  int64_t blocks() const { return ((groups << lane_bits) + kBlockThreads - 1) / kBlockThreads; }

  int64_t groups;
  int lane_bits = 0;
};

// All of a group's threads must make the same calls. On the host its first thread acts for all.
struct Group {
  TF_SPARSE_DEVICE Group(Grid grid, int64_t block, int thread)
      : index((block * kBlockThreads + thread) >> grid.lane_bits),
        lanes(1 << grid.lane_bits),
        lane(thread & (lanes - 1)),
        mask((~0u >> (kWarp - lanes)) << (thread % kWarp - lane)) {}

#ifdef __CUDACC__
  // Calls body(lane) on each thread.
  template <class Body>
  TF_SPARSE_DEVICE void EachLane(const Body& body) const {
    body(lane);
  }

  // The sum of body(lane), with the same bits on each thread.
  template <class Body>
  TF_SPARSE_DEVICE float Sum(const Body& body) const {
    float sum = body(lane);
    for (int other = lanes / 2; other > 0; other /= 2) sum += __shfl_xor_sync(mask, sum, other);
    return sum;
  }

  // Calls body() on one thread, and gives all its result.
  template <class T, class Body>
  TF_SPARSE_DEVICE T Once(const Body& body) const {
    return __shfl_sync(mask, lane == 0 ? body() : T{}, 0, lanes);
  }
#else
  template <class Body>
  void EachLane(const Body& body) const {
    for (int i = lanes - 1; i >= 0; --i) body(i);
  }

  template <class Body>
  float Sum(const Body& body) const {
    float sums[kWarp];
    for (int i = 0; i < lanes; ++i) sums[i] = body(i);
    for (int other = lanes / 2; other > 0; other /= 2) {
      for (int i = 0; i < other; ++i) sums[i] += sums[i + other];
    }
    return sums[0];
  }

  template <class T, class Body>
  T Once(const Body& body) const {
    return body();
  }
#endif

  int64_t index;
  int lanes, lane;
  uint32_t mask;  // its threads within their warp
};

#ifdef __CUDACC__
TF_SPARSE_DEVICE void AtomicMin(uint32_t* least, uint32_t value) { atomicMin(least, value); }
TF_SPARSE_DEVICE void AtomicMin(uint64_t* least, uint64_t value) {
  atomicMin(reinterpret_cast<unsigned long long*>(least), static_cast<unsigned long long>(value));
}

inline void Check(Queue& queue, cudaError_t result) {
  if (result != cudaSuccess) queue.Fail(cudaGetErrorString(result));
}

inline cudaStream_t StreamOf(const Queue& queue) {
  return static_cast<cudaStream_t>(queue.stream());
}

// Without the second bound, ptxas spills a register now and then to fit one more block.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, 3) RunGrid(const Kernel kernel, const Grid grid) {
  const Group group(grid, blockIdx.x, threadIdx.x);
  if (group.index < grid.groups) kernel(group);
}

template <class Kernel>
void Launch(Queue& queue, Grid grid, const Kernel& kernel) {
  if (grid.blocks() > INT32_MAX) queue.Fail("the grid is too large");
  if (!queue.ok() || grid.groups == 0) return;
  RunGrid<<<grid.blocks(), kBlockThreads, 0, StreamOf(queue)>>>(kernel, grid);
  Check(queue, cudaGetLastError());
}
#else
inline void AtomicMin(uint32_t* least, uint32_t value) { *least = std::min(*least, value); }
inline void AtomicMin(uint64_t* least, uint64_t value) { *least = std::min(*least, value); }

// If it is set, each launch calls it with the mangled name of the kernel's type.
inline void (*before_launch)(const char* kernel) = nullptr;

// Blocks run in another order at each launch.
template <class Kernel>
void Launch(Queue& queue, Grid grid, const Kernel& kernel) {
  if (!queue.ok() || grid.groups == 0) return;
  if (before_launch) before_launch(typeid(Kernel).name());
  static thread_local std::mt19937 random;
  std::vector<int64_t> blocks(grid.blocks());
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (int64_t block : blocks) {
    for (int thread = 0; thread < kBlockThreads; thread += 1 << grid.lane_bits) {
      const Group group(grid, block, thread);
      if (group.index < grid.groups) kernel(group);
    }
  }
}
#endif

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_GRID_H_
