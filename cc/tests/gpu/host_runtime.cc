// Stands in for cc/gpu/runtime.cu when the kernels run on the host. Work is done as it is enqueued.

#include "cc/tests/gpu/host_runtime.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "cc/gpu/primitives.h"
#include "cc/tests/gpu/memory.h"

namespace tf_sparse::gpu {

void SortPairs(Queue& queue, const uint64_t* keys, const int32_t* values, int64_t count, int bits,
               uint64_t* sorted_keys, int32_t* sorted_values) {
  if (!queue.ok()) return;
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.data(), order.data() + count,
                   [=](int32_t a, int32_t b) { return (keys[a] & mask) < (keys[b] & mask); });
  for (int64_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i]];
    sorted_values[i] = values[order[i]];
  }
}

void InclusiveSum(Queue& queue, int64_t* values, int64_t count) {
  if (queue.ok()) std::partial_sum(values, values + count, values);
}

void Queue::Activate() {}

void Queue::Fill(void* to, uint8_t byte, size_t bytes) {
  if (ok()) std::memset(to, byte, bytes);
}

void Queue::Copy(void* to, const void* from, size_t bytes) {
  if (!ok()) return;
  if (before_copy) before_copy(to, from, bytes);
  std::memcpy(to, from, bytes);
}

std::function<void()> Queue::Mark() {
  return [] {};
}

std::string DeviceProblem() { return ""; }

std::shared_ptr<void> SharedMemory(size_t bytes) {
  return {std::memset(std::malloc(bytes), 0x7E, bytes), std::free};
}

}  // namespace tf_sparse::gpu
