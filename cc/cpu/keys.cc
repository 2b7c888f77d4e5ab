#include "cc/cpu/keys.h"

#include <algorithm>
#include <random>

#include "cc/cpu/buffers.h"

namespace tf_sparse {

const uint64_t kHashSalt = uint64_t{std::random_device()()} << 32 | std::random_device()();

std::vector<int32_t> GroupKeys(Keys keys, int32_t* groups) {
  constexpr int64_t kBatch = 32;
  const uint64_t size = 2 * keys.count + 1;
  const Buffer<int32_t> slots = MakeBuffer<int32_t>(size);  // each holds a first position, or -1
  std::fill_n(slots.get(), size, -1);
  std::vector<int32_t> firsts;
  firsts.reserve(keys.count);
  for (int64_t begin = 0; begin < keys.count; begin += kBatch) {
    const int64_t end = std::min(begin + kBatch, keys.count);
    uint64_t homes[kBatch];
    for (int64_t i = begin; i < end; ++i) {
      homes[i - begin] = Reduce(HashOf(keys.Key(i) + keys.Table(i) * kGolden), size);
      __builtin_prefetch(&slots[homes[i - begin]]);
    }
    for (int64_t i = begin; i < end; ++i) {
      for (uint64_t slot = homes[i - begin];; slot = slot + 1 == size ? 0 : slot + 1) {
        const int32_t first = slots[slot];
        if (first < 0) {
          slots[slot] = i;
          groups[i] = firsts.size();
          firsts.push_back(i);
          break;
        }
        if (keys.Key(first) == keys.Key(i) && keys.Table(first) == keys.Table(i)) {
          groups[i] = groups[first];
          break;
        }
      }
    }
  }
  return firsts;
}

}  // namespace tf_sparse
