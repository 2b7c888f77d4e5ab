// Stands in for cc/gpu/runtime.cu when the kernels run on the host. Work is done as it is enqueued.

#include "cc/tests/gpu/host_runtime.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cc/gpu/primitives.h"
#include "cc/tests/gpu/memory.h"

namespace tf_sparse::gpu {

// As in CUB, the result changes sides with each pass of 8 bits, and the other side is spoilt.
template <class Key>
Pairs<Key> SortPairs(Queue& queue, Pairs<Key> given, Pairs<Key> spare, int64_t count, int bits) {
  if (!queue.ok()) return given;
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  std::vector<std::pair<Key, int32_t>> pairs(count);
  for (int64_t i = 0; i < count; ++i) pairs[i] = {given.keys[i], given.values[i]};
  std::stable_sort(pairs.data(), pairs.data() + count, [=](const auto& a, const auto& b) {
    return (a.first & mask) < (b.first & mask);
  });
  if ((bits + 7) / 8 % 2 == 1) std::swap(given, spare);
  for (int64_t i = 0; i < count; ++i) {
    given.keys[i] = pairs[i].first;
    given.values[i] = pairs[i].second;
    spare.keys[i] = spare.values[i] = -1;
  }
  return given;
}

template Pairs<uint32_t> SortPairs(Queue&, Pairs<uint32_t>, Pairs<uint32_t>, int64_t, int);
template Pairs<uint64_t> SortPairs(Queue&, Pairs<uint64_t>, Pairs<uint64_t>, int64_t, int);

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
