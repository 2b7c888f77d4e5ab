// Large buffers that are kept for the next step.
//
// The C library hands large blocks back to the kernel, and faulting one in again takes several
// times as long as filling it. Idle buffers are at most twice the most that was ever in use at
// once, and at most 1 GiB.
#ifndef TF_SPARSE_CC_CPU_BUFFERS_H_
#define TF_SPARSE_CC_CPU_BUFFERS_H_

#include <cstddef>
#include <memory>
#include <new>

namespace tf_sparse {

inline constexpr size_t kBufferAlignment = 64;

// TakeBuffer returns uninitialised memory, or null if that has run out. Any thread may call these.
void* TakeBuffer(size_t bytes);
void ReturnBuffer(void* buffer);
size_t IdleBufferBytes();

struct BufferReturner {
  void operator()(void* buffer) const { ReturnBuffer(buffer); }
};

template <class T>
using Buffer = std::unique_ptr<T[], BufferReturner>;

template <class T>
Buffer<T> MakeBuffer(size_t count) {
  void* const buffer = TakeBuffer(count * sizeof(T));
  if (buffer == nullptr) throw std::bad_alloc();
  return Buffer<T>(static_cast<T*>(buffer));
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_BUFFERS_H_
