#include "cc/cpu/key_set.h"

#include <utility>

namespace tf_sparse {
namespace {

// A map starts to grow at this many keys a bucket, and is replaced before it has a seventh more.
constexpr int64_t kKeysPerBucket = 7, kCopiesPerInsertion = 8;
constexpr int64_t kFirstBuckets = 8, kCopiesAhead = 16;

int64_t BucketsFor(int64_t keys) { return keys / kKeysPerBucket + 1; }

}  // namespace

KeySet::KeySet(int64_t room, bool evicts_by_count, int64_t clock)
    : room_(room),
      open_date_(clock + 1),
      records_(MakePages<Record>(room)),
      by_age_(room),
      sampler_(std::make_unique<PlaceSampler>(room)),
      map_(std::min(kFirstBuckets, BucketsFor(room))) {
  if (evicts_by_count) by_count_.emplace(room);
}

void KeySet::Restamp(int64_t place, Stamp stamp) {
  open_ += (stamp.date() == open_date_) - IsOpen(place);
  records_[place].stamp = stamp;
  Rerank(place);
  sampler_->NoteCount(place);
}

void KeySet::EndUpdate() {
  ++open_date_, open_ = 0;
  if (strings) strings->EndUpdate();
}

void KeySet::Rerank(int64_t place) {
  by_age_.Lower(place, records_[place].ByAge());
  if (by_count_) by_count_->Lower(place, records_[place].ByCount());
}

int64_t KeySet::Insert(Record record, int64_t wanted) {
  Grow();
  int64_t place = end_;
  if (end_ <= wanted && wanted < room_) {
    for (; place < wanted; ++place) {
      records_[place].stamp.bits = Record::kFree;
      free_.push(place);
    }
  } else if (!free_.empty()) {
    place = free_.top();
    free_.pop();
  }
  end_ = std::max(end_, place + 1);
  records_[place] = record;
  ++size_;
  open_ += IsOpen(place);
  map_.Insert(HashOf(record.key), place);
  if (place < copied_) larger_->Insert(HashOf(record.key), place);
  Rerank(place);
  sampler_->NoteKey(place);
  if (strings) strings->Claim(place, record.key);
  return place;
}

void KeySet::Grow() {
  if (!larger_) {
    if (size_ < map_.buckets() * kKeysPerBucket) return;
    larger_.emplace(std::min(map_.buckets() * 3 / 2 + 1, BucketsFor(room_)));
  }
  // Free places must be passed too.
  const int64_t stop =
      std::min(copied_ + kCopiesPerInsertion * ((end_ + size_) / (size_ + 1)), end_);
  for (; copied_ < stop; ++copied_) {
    if (copied_ + kCopiesAhead < end_) {
      __builtin_prefetch(larger_->Home(HashOf(records_[copied_ + kCopiesAhead].key)));
    }
    if (!records_[copied_].is_free()) larger_->Insert(HashOf(records_[copied_].key), copied_);
  }
  if (copied_ == end_) {
    map_ = *std::exchange(larger_, std::nullopt);
    copied_ = 0;
  }
}

void KeySet::Free(int64_t place) {
  sampler_->NoteKey(place);
  if (strings) strings->Release(place, records_[place].key);
  free_.push(place);
  --size_;
  open_ -= IsOpen(place);
  records_[place].stamp.bits = Record::kFree;
}

void KeySet::Unmap(uint64_t hash, int64_t place) {
  map_.Erase(hash, place);
  if (place < copied_) larger_->Erase(hash, place);
}

void KeySet::Erase(int64_t place) {
  Unmap(HashOf(records_[place].key), place);
  Free(place);
}

// Erases the places that next(how many so far) gives, until that is -1. Each leaves the map only
// once the next has been found, by when its bucket has arrived from memory.
template <class Next>
int64_t KeySet::EraseEach(const Next& next) {
  int64_t count = 0;
  for (int64_t place = next(count); place >= 0;) {
    const uint64_t hash = HashOf(records_[place].key);
    __builtin_prefetch(map_.Home(hash));
    Free(place);
    Unmap(hash, std::exchange(place, next(++count)));
  }
  return count;
}

int64_t KeySet::Oldest(Rank below) {
  return by_age_.Least(below, end_, [&](int64_t place) { return records_[place].ByAge(); });
}

int64_t KeySet::EraseUpTo(int64_t date) {
  if (date < 0) return 0;
  const Rank below = Record{INT64_MIN, Stamp::Of(date + 1, 0)}.ByAge();
  return EraseEach([&](int64_t) { return Oldest(below); });
}

void KeySet::Evict(int64_t count) {
  if (!by_count_) {  // open keys are the youngest
    EraseEach([&](int64_t done) { return done < count ? Oldest(kUnranked) : -1; });
    return;
  }
  std::vector<int64_t> hidden;
  const auto unless_open = [&](int64_t place) {
    if (!IsOpen(place)) return records_[place].ByCount();
    hidden.push_back(place);
    return kUnranked;
  };
  EraseEach([&](int64_t done) {
    return done < count ? by_count_->Least(kUnranked, end_, unless_open) : -1;
  });
  for (int64_t place : hidden) Rerank(place);
}

}  // namespace tf_sparse
