// Arrays and a queue for the tests of the GPU core.
#ifndef TF_SPARSE_CC_TESTS_GPU_FIXTURES_H_
#define TF_SPARSE_CC_TESTS_GPU_FIXTURES_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cc/gpu/gpu.h"
#include "cc/tests/check.h"
#include "cc/tests/gpu/memory.h"
#include "cc/tests/inputs.h"

namespace tf_sparse::gpu {

template <class T>
class Array {
 public:
  // With an offset, it starts that many elements into its memory, as a slice of a tensor may.
  explicit Array(int64_t size, int offset = 0)
      : memory_(SharedMemory((size + offset) * sizeof(T))),
        data_(static_cast<T*>(memory_.get()) + offset),
        size_(size) {}
  Array(const std::vector<T>& values, int offset = 0) : Array(values.size(), offset) {
    std::copy(values.begin(), values.end(), data_);
  }

  T* data() const { return data_; }
  int64_t size() const { return size_; }
  T& operator[](int64_t i) const { return data_[i]; }
  std::vector<T> values() const { return {data_, data_ + size_}; }

 private:
  std::shared_ptr<void> memory_;
  T* data_;
  int64_t size_;
};

class TestQueue : public Queue {
 public:
  // Memory runs out after `allocations`.
  explicit TestQueue(size_t allocations = SIZE_MAX)
      : Queue(0, nullptr, [this, allocations](size_t bytes) {
          return scratch_.size() < allocations ? scratch_.emplace_back(SharedMemory(bytes)).get()
                                               : nullptr;
        }) {
    Activate();
  }

  void Finish() {
    Mark()();
    if (!ok()) std::fprintf(stderr, "%s\n", error().c_str());
    CHECK(ok());
  }

 private:
  std::vector<std::shared_ptr<void>> scratch_;
};

// Small multiples of 2^-6, whose sums are exact in any order.
inline std::vector<float> ExactFloats(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<int>(generator() % 33) - 16) / 64.0f;
  return values;
}

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_TESTS_GPU_FIXTURES_H_
