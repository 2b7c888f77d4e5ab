#include "cc/cpu/buffers.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>

#include "cc/cpu/huge_pages.h"

namespace tf_sparse {
namespace {

// The C library reuses smaller blocks by itself.
constexpr size_t kMinKeptBytes = 1 << 16;
constexpr size_t kMaxIdleBytes = 1 << 30;

// A header lies just before each buffer.
struct alignas(kBufferAlignment) Header {
  size_t capacity;
  uint64_t returned_at;
};

Header* Allocate(size_t capacity) {
  void* block;
  if (posix_memalign(&block, kBufferAlignment, sizeof(Header) + capacity) != 0) return nullptr;
  UseHugePages(block, capacity);
  return new (block) Header{capacity, 0};
}

class Pool {
 public:
  Header* Take(size_t bytes) {
    std::unique_lock lock(mutex_);
    Header* header;
    const auto fit = idle_.lower_bound(bytes);
    if (fit != idle_.end() && fit->first <= bytes + bytes / 4) {
      header = Remove(fit);
    } else {
      lock.unlock();
      header = Allocate(bytes + bytes / 16);  // the next batch may be a little larger
      if (header == nullptr) return nullptr;
      lock.lock();
    }
    used_bytes_ += header->capacity;
    most_used_bytes_ = std::max(most_used_bytes_, used_bytes_);
    return header;
  }

  void Return(Header* header) {
    const std::lock_guard lock(mutex_);
    used_bytes_ -= header->capacity;
    if (header->capacity > kMaxIdleBytes) return std::free(header);
    header->returned_at = ++returns_;
    // The buffer goes before its equals, so that the one most likely to be cached is taken first.
    idle_.emplace_hint(idle_.lower_bound(header->capacity), header->capacity, header);
    idle_bytes_ += header->capacity;
    while (idle_bytes_ > std::min(kMaxIdleBytes, 2 * most_used_bytes_)) {
      std::free(Remove(std::min_element(idle_.begin(), idle_.end(), [](auto& a, auto& b) {
        return a.second->returned_at < b.second->returned_at;
      })));
    }
  }

  size_t IdleBytes() {
    const std::lock_guard lock(mutex_);
    return idle_bytes_;
  }

 private:
  Header* Remove(std::multimap<size_t, Header*>::iterator entry) {
    Header* const header = entry->second;
    idle_bytes_ -= header->capacity;
    idle_.erase(entry);
    return header;
  }

  std::mutex mutex_;
  std::multimap<size_t, Header*> idle_;  // by capacity
  size_t idle_bytes_ = 0, used_bytes_ = 0, most_used_bytes_ = 0;
  uint64_t returns_ = 0;
};

Pool& ThePool() {
  static Pool* const pool = new Pool;  // tensors may outlive static objects
  return *pool;
}

}  // namespace

void* TakeBuffer(size_t bytes) {
  if (bytes > SIZE_MAX / 2) return nullptr;
  Header* const header = bytes < kMinKeptBytes ? Allocate(bytes) : ThePool().Take(bytes);
  return header == nullptr ? nullptr : header + 1;
}

void ReturnBuffer(void* buffer) {
  if (buffer == nullptr) return;
  Header* const header = static_cast<Header*>(buffer) - 1;
  if (header->capacity < kMinKeptBytes) return std::free(header);
  ThePool().Return(header);
}

size_t IdleBufferBytes() { return ThePool().IdleBytes(); }

}  // namespace tf_sparse
