// The stand-in GPUs' memory, and the counters that tests read.
#ifndef TF_SPARSE_CC_TESTS_STAND_IN_ACCOUNTS_H_
#define TF_SPARSE_CC_TESTS_STAND_IN_ACCOUNTS_H_

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "tensorflow/core/framework/allocator.h"

namespace tf_sparse::stand_in {

class Counters {
 public:
  static Counters& Get() {
    static auto* const counters = new Counters;
    return *counters;
  }

  void Add(const std::string& name, int64_t amount = 1) {
    const std::lock_guard lock(mutex_);
    values_[name] += amount;
  }

  void AtLeast(const std::string& name, int64_t value) {
    const std::lock_guard lock(mutex_);
    values_[name] = std::max(values_[name], value);
  }

  // `way` is "to host", "to device" or "between devices". `cause` is for a person to read.
  void Copied(const std::string& way, int64_t bytes, const std::string& cause) {
    Add("copies " + way);
    Add("bytes " + way, bytes);
    Add("copy " + way + ": " + cause);
    AtLeast("largest copy", bytes);
  }

  std::map<std::string, int64_t> Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(values_, {});
  }

 private:
  std::mutex mutex_;
  std::map<std::string, int64_t> values_;
};

// Host memory that counts as one device's. It starts full of NaNs, as a card's may.
class Memory : public tensorflow::Allocator {
 public:
  static constexpr int kDevices = 2;
  static constexpr int64_t kBytes = int64_t{1} << 33;

  static Memory& Of(int device) {
    static auto* const all = new Memory[kDevices];
    return all[device];
  }

  // The host's memory that a kernel may copy from without waiting.
  static Memory& Pinned() {
    static auto* const pinned = new Memory;
    return *pinned;
  }

  // The device whose memory this is, or -1.
  static int DeviceOf(const void* address) {
    for (int device = 0; device < kDevices; ++device) {
      if (Of(device).Holds(static_cast<const char*>(address))) return device;
    }
    return -1;
  }

  std::string Name() override { return "stand_in_gpu"; }

  void* AllocateRaw(size_t, size_t bytes) override {
    constexpr size_t kAlignment = 256;
    const std::lock_guard lock(mutex_);
    if (bytes > static_cast<size_t>(std::max<int64_t>(limit_ - used_, 0))) return nullptr;
    void* const block = std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment);
    if (block == nullptr) return nullptr;
    blocks_[static_cast<char*>(block)] = bytes;
    used_ += bytes;
    if (this != &Pinned()) Counters::Get().AtLeast("largest allocation", bytes);
    return std::memset(block, 0xFF, bytes);
  }

  void DeallocateRaw(void* block) override {
    const std::lock_guard lock(mutex_);
    used_ -= blocks_.extract(static_cast<char*>(block)).mapped();
    std::free(block);
  }

  // Refuses to hand out more than this beyond what is in use now.
  void Leave(int64_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = used_ + bytes;
  }

  bool Holds(const char* address) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.lower_bound(address);
    return block != blocks_.end() && address < block->first + block->second;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, size_t, std::greater<>> blocks_;
  int64_t used_ = 0, limit_ = kBytes;
};

}  // namespace tf_sparse::stand_in

#endif  // TF_SPARSE_CC_TESTS_STAND_IN_ACCOUNTS_H_
