// A hash map of a fixed size, from a key's hash to its place in an array that holds the key.
//
// Abseil's maps store the key too, which with a row's number takes 19 to 39 bytes against 9 to 14
// here, and they grow in one pause. A probe here reads one cache line, rarely two.
#ifndef TF_SPARSE_CC_CPU_KEY_MAP_H_
#define TF_SPARSE_CC_CPU_KEY_MAP_H_

#include <cstdint>

#include "cc/cpu/keys.h"
#include "cc/cpu/pages.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tf_sparse {

class KeyMap {
 public:
  static constexpr int kBucketSlots = 12;

  explicit KeyMap(int64_t buckets) : size_(buckets), buckets_(MakePages<Bucket>(buckets)) {}

  int64_t buckets() const { return size_; }
  const void* Home(uint64_t hash) const { return &buckets_[Reduce(hash, size_)]; }

  // The place that Find will most likely return, to prefetch, or -1.
  int64_t Guess(uint64_t hash) const {
    const Bucket& bucket = buckets_[Reduce(hash, size_)];
    const unsigned matches = bucket.Matches(Tag(hash));
    return matches ? int64_t{bucket.places[__builtin_ctz(matches)]} : -1;
  }

  // The place for which is_key(place) holds, or -1.
  template <class IsKey>
  int64_t Find(uint64_t hash, const IsKey& is_key) const {
    for (int64_t at = Reduce(hash, size_), left = size_; left > 0; at = Next(at), --left) {
      const Bucket& bucket = buckets_[at];
      for (unsigned matches = bucket.Matches(Tag(hash)); matches; matches &= matches - 1) {
        const int64_t place = bucket.places[__builtin_ctz(matches)];
        if (is_key(place)) return place;
      }
      if (bucket.passed == 0) break;
    }
    return -1;
  }

  // Adds a key's place. There must be a free slot.
  void Insert(uint64_t hash, int64_t place) {
    for (int64_t at = Reduce(hash, size_);; at = Next(at)) {
      Bucket& bucket = buckets_[at];
      if (const unsigned free = bucket.Matches(0)) {
        bucket.tags[__builtin_ctz(free)] = Tag(hash);
        bucket.places[__builtin_ctz(free)] = place;
        return;
      }
      ++bucket.passed;
    }
  }

  // Removes a key's place, which must have been inserted.
  void Erase(uint64_t hash, int64_t place) {
    for (int64_t at = Reduce(hash, size_);; at = Next(at)) {
      Bucket& bucket = buckets_[at];
      for (unsigned matches = bucket.Matches(Tag(hash)); matches; matches &= matches - 1) {
        if (bucket.places[__builtin_ctz(matches)] == place) {
          bucket.tags[__builtin_ctz(matches)] = 0;
          return;
        }
      }
      --bucket.passed;
    }
  }

 private:
  struct alignas(64) Bucket {
    // A bit for each slot with this tag.
    unsigned Matches(uint8_t tag) const {
#ifdef __SSE2__
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi8(tag))) & ((1 << kBucketSlots) - 1);
#else
      unsigned matches = 0;
      for (int i = 0; i < kBucketSlots; ++i) matches |= (tags[i] == tag) << i;
      return matches;
#endif
    }

    uint8_t tags[kBucketSlots];  // 0 marks a free slot
    // How many keys found this bucket full and lie further on. So erasing leaves no tombstone.
    uint32_t passed;
    uint32_t places[kBucketSlots];
  };

  static uint8_t Tag(uint64_t hash) { return (hash & 0xFF) + ((hash & 0xFF) == 0); }
  int64_t Next(int64_t at) const { return at + 1 == size_ ? 0 : at + 1; }

  int64_t size_;
  Pages<Bucket> buckets_;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_MAP_H_
