// The keys of dynamic tables: their hashes, their owners, and which of a batch's are equal.
#ifndef TF_SPARSE_CC_CPU_KEYS_H_
#define TF_SPARSE_CC_CPU_KEYS_H_

#include <cstdint>
#include <vector>

namespace tf_sparse {

// A batch of keys. If it is for several stacked tables, each key is followed by its table's number.
struct Keys {
  int64_t Key(int64_t i) const { return data[i * words]; }
  int64_t Table(int64_t i) const { return words == 2 ? data[2 * i + 1] : 0; }

  const int64_t* data = nullptr;
  int64_t count = 0;
  int words = 1;
};

// The finalizer of SplitMix64. Every bit of the result depends on every bit of `x`, so keys with a
// pattern spread as random ones do. Initial rows and owners rest on it: it must never change.
inline uint64_t Scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

inline constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The salt of the maps in memory. It differs from process to process, so that nobody can choose
// keys that crowd into one bucket. No result depends on it.
extern const uint64_t kHashSalt;
inline uint64_t HashOf(uint64_t key) { return Scramble(key ^ kHashSalt); }

// Maps a hash's high bits evenly onto [0, count).
inline uint64_t Reduce(uint64_t hash, uint64_t count) {
  return static_cast<unsigned __int128>(hash) * count >> 64;
}

// Which of a table's shards holds a key. It is independent of the key's place in that shard's map.
inline int64_t OwnerOf(int64_t key, int64_t shards) {
  return Reduce(Scramble(static_cast<uint64_t>(key) + kGolden), shards);
}

// Numbers the distinct keys in the order that they first occur, writes each key's number to
// `groups`, and returns the position of each one's first occurrence.
std::vector<int32_t> GroupKeys(Keys keys, int32_t* groups);

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEYS_H_
