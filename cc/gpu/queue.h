// Where the GPU core's work goes. Plain C++, like gpu.h.
#ifndef TF_SPARSE_CC_GPU_QUEUE_H_
#define TF_SPARSE_CC_GPU_QUEUE_H_

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace tf_sparse::gpu {

// What the host may want to know once the work is done.
struct Report {
  static constexpr uint32_t kNone = ~0u;

  int64_t bad_id() const { return bad_id_halves[1] << 32 | (bad_id_halves[0] & UINT32_MAX); }

  uint32_t bad_position;  // of the first bad id
  uint32_t bad_index;     // of the first bad pick, row or bag
  // Each is the least of (position << 32 | half of the id) over the bad ids, the low half first.
  // Both come from the first bad id, which no second kernel then has to fetch.
  uint64_t bad_id_halves[2];
  int64_t distinct;  // if ids were counted
};

// Somebody else's stream and allocator. After the first failure nothing more is enqueued.
class Queue {
 public:
  // Returns null, or device memory that is aligned to 16 bytes and outlives the work.
  using Allocator = std::function<void*(size_t bytes)>;

  Queue(int device, void* stream, Allocator allocate)
      : device_(device), stream_(stream), allocate_(std::move(allocate)) {}

  int device() const { return device_; }
  void* stream() const { return stream_; }
  bool ok() const { return error_.empty(); }
  const std::string& error() const { return error_; }
  void Fail(const std::string& error) {
    if (ok()) error_ = error;
  }

  template <class T>
  T* Allocate(int64_t count) {
    void* const memory = ok() && count > 0 ? allocate_(count * sizeof(T)) : nullptr;
    if (count > 0 && memory == nullptr) Fail("out of memory");
    return static_cast<T*>(memory);
  }

  // Makes the device the calling thread's. Call it on each thread before anything else.
  void Activate();

  void Fill(void* to, uint8_t byte, size_t bytes);
  // Within the device, or to pinned host memory. A copy from pageable memory could block.
  void Copy(void* to, const void* from, size_t bytes);

  // Returns a function, to be called once on any thread, that waits for the work enqueued so far.
  std::function<void()> Mark();

 private:
  const int device_;
  void* const stream_;
  const Allocator allocate_;
  std::string error_;
};

// Why the kernels cannot run on the device that was last activated, or empty if they can.
std::string DeviceProblem();

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_QUEUE_H_
