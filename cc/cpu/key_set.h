// Keys, each with a place, a count and a date: those that a table holds, or those that wait.
//
// All that it answers follows from the keys, their places and their stamps. So a set that is filled
// again from those behaves exactly as the original would have.
#ifndef TF_SPARSE_CC_CPU_KEY_SET_H_
#define TF_SPARSE_CC_CPU_KEY_SET_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <queue>
#include <vector>

#include "cc/cpu/key_map.h"
#include "cc/cpu/key_strings.h"
#include "cc/cpu/place_sampler.h"
#include "cc/cpu/ranking.h"

namespace tf_sparse {

// A key's date and count in one word, so that its record takes 16 bytes. Counts stop at the most.
struct Stamp {
  static constexpr int kCountBits = 24;
  static constexpr int64_t kMaxCount = (1 << kCountBits) - 1;
  static constexpr int64_t kMaxDate = (int64_t{1} << (64 - kCountBits)) - 2;

  static Stamp Of(int64_t date, int64_t count) {
    return {static_cast<uint64_t>(date) << kCountBits | std::min(count, kMaxCount)};
  }
  int64_t date() const { return bits >> kCountBits; }
  int64_t count() const { return bits & kMaxCount; }

  uint64_t bits;
};

struct Record {
  static constexpr uint64_t kFree = ~uint64_t{0};

  bool is_free() const { return stamp.bits == kFree; }
  // Ranks by date, then count, then key.
  Rank ByAge() const { return Ranked(stamp.bits); }
  // Ranks by count, then date, then key.
  Rank ByCount() const { return Ranked(stamp.bits << (64 - Stamp::kCountBits) | stamp.date()); }

  int64_t key;
  Stamp stamp;

 private:
  Rank Ranked(uint64_t first) const {
    return is_free() ? kUnranked : Rank{first} << 64 | (key ^ uint64_t{1} << 63);
  }
};

class KeySet {
 public:
  // Places are below `room`, which is below 2^32. `clock` is the date of the last update that has
  // ended. Keys with the next date belong to the update under way, and are called open.
  KeySet(int64_t room, bool evicts_by_count, int64_t clock);

  int64_t size() const { return size_; }
  int64_t end() const { return end_; }  // no place from here on has been used
  int64_t open() const { return open_; }
  bool IsOpen(int64_t place) const { return records_[place].stamp.date() == open_date_; }
  const Record& operator[](int64_t place) const { return records_[place]; }
  const KeyMap& map() const { return map_; }
  PlaceSampler& sampler() const { return *sampler_; }

  // The key's place, or -1. `hash` is HashOf(key).
  int64_t Find(int64_t key, uint64_t hash) const {
    return map_.Find(hash, [&](int64_t place) { return records_[place].key == key; });
  }

  // Adds to a key's count, and makes it open.
  void Touch(int64_t place, int64_t occurrences) {
    Stamp& stamp = records_[place].stamp;
    open_ += stamp.date() != open_date_;
    stamp = Stamp::Of(open_date_, stamp.count() + occurrences);
    sampler_->NoteCount(place);
  }

  void Restamp(int64_t place, Stamp stamp);
  void EndUpdate();

  // Adds a key that is not here, and returns its place: `wanted` if that has never been used, and
  // otherwise the first free one. size() must be below the room.
  int64_t Insert(Record record, int64_t wanted = -1);
  void Erase(int64_t place);

  // The place of the oldest key, if its rank by age is under `below`, or else -1.
  int64_t Oldest(Rank below);
  // Erases every key that is dated `date` or earlier, and returns their number.
  int64_t EraseUpTo(int64_t date);
  // Erases the `count` oldest or rarest keys that are not open. There must be so many.
  void Evict(int64_t count);

  std::optional<KeyStrings> strings;

 private:
  void Rerank(int64_t place);
  void Free(int64_t place);
  void Unmap(uint64_t hash, int64_t place);
  void Grow();
  template <class Next>
  int64_t EraseEach(const Next& next);

  int64_t room_, open_date_;
  int64_t size_ = 0, end_ = 0, open_ = 0;
  Pages<Record> records_;
  std::priority_queue<uint32_t, std::vector<uint32_t>, std::greater<>> free_;  // places below end_
  Ranking by_age_;
  std::optional<Ranking> by_count_;
  std::unique_ptr<PlaceSampler> sampler_;

  // Each insertion copies a few keys to the larger map, which takes over once it has them all.
  KeyMap map_;
  std::optional<KeyMap> larger_;
  int64_t copied_ = 0;  // it has the keys of the places below this
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_SET_H_
