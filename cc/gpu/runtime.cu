// The calls of the CUDA runtime and of CUB. cc/tests/gpu/host_runtime.cc stands in for this file.

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "cc/gpu/grid.h"
#include "cc/gpu/primitives.h"

namespace tf_sparse::gpu {
namespace {

// CUB is called once to size its scratch, and once to work.
template <class Call>
void WithScratch(Queue& queue, const Call& call) {
  size_t bytes = 0;
  if (queue.ok()) Check(queue, call(nullptr, bytes));
  char* const scratch = queue.Allocate<char>(std::max<size_t>(bytes, 1));
  if (queue.ok()) Check(queue, call(scratch, bytes));
}

__global__ void Probe() {}

}  // namespace

// Given two buffers that it may overwrite, CUB needs no third one in its scratch.
template <class Key>
Pairs<Key> SortPairs(Queue& queue, Pairs<Key> given, Pairs<Key> spare, int64_t count, int bits) {
  cub::DoubleBuffer<Key> keys(given.keys, spare.keys);
  cub::DoubleBuffer<int32_t> values(given.values, spare.values);
  WithScratch(queue, [&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, values, static_cast<int>(count), 0,
                                           bits, StreamOf(queue));
  });
  return {keys.Current(), values.Current()};
}

template Pairs<uint32_t> SortPairs(Queue&, Pairs<uint32_t>, Pairs<uint32_t>, int64_t, int);
template Pairs<uint64_t> SortPairs(Queue&, Pairs<uint64_t>, Pairs<uint64_t>, int64_t, int);

void InclusiveSum(Queue& queue, int64_t* values, int64_t count) {
  WithScratch(queue, [&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, static_cast<int>(count),
                                         StreamOf(queue));
  });
}

void Queue::Activate() {
  cudaGetLastError();  // an earlier op's, which that op has reported
  Check(*this, cudaSetDevice(device_));
}

void Queue::Fill(void* to, uint8_t byte, size_t bytes) {
  if (ok()) Check(*this, cudaMemsetAsync(to, byte, bytes, StreamOf(*this)));
}

void Queue::Copy(void* to, const void* from, size_t bytes) {
  if (ok()) Check(*this, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, StreamOf(*this)));
}

std::function<void()> Queue::Mark() {
  cudaEvent_t event = nullptr;
  Check(*this, cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming));
  if (event == nullptr) return [] {};
  Check(*this, cudaEventRecord(event, StreamOf(*this)));
  return [this, event] {
    Check(*this, cudaEventSynchronize(event));
    Check(*this, cudaEventDestroy(event));
  };
}

std::string DeviceProblem() {
  // Fails for a driver older than the runtime, and for a card older than the code.
  cudaFuncAttributes attributes;
  const cudaError_t result = cudaFuncGetAttributes(&attributes, Probe);
  return result == cudaSuccess ? "" : cudaGetErrorString(result);
}

}  // namespace tf_sparse::gpu
