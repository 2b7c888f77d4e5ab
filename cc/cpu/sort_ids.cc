#include "cc/cpu/sort_ids.h"

#include <algorithm>
#include <type_traits>
#include <utility>

namespace tf_sparse {
namespace {

// Below this a chunk takes less time than handing it to another thread.
constexpr int64_t kMinChunk = 8192;
// A pass writes to one cache line for each digit value, and these must stay in the L2 cache.
constexpr int kMaxDigitBits = 12;

int BitWidth(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

// Equal shares of [0, size), one for each thread that is worth its while.
struct Chunks {
  Chunks(int64_t size, const Team& team)
      : size(size), count(std::clamp<int64_t>(size / kMinChunk, 1, team.threads())) {}
  int64_t Begin(int64_t chunk) const { return size * chunk / count; }

  int64_t size, count;
};

void PrefetchNextLine(const Entry* entry) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(entry) + 64), 1);
}

// A digit of the key.
struct Digit {
  uint32_t Of(Entry entry) const { return entry.key >> shift & (Values() - 1); }
  uint32_t Values() const { return 1u << bits; }

  int shift, bits;
};

// Calls visit(batch, size) on the entries read(begin), ..., read(end - 1), a few at a time. Reading
// ahead of the writes matters where a load may not pass a store, as under some defences against
// Spectre.
template <class Read, class Visit>
void InBatches(Read read, int64_t begin, int64_t end, Visit visit) {
  constexpr int kBatch = 8;
  for (; begin + kBatch <= end; begin += kBatch) {
    Entry batch[kBatch];
    for (int i = 0; i < kBatch; ++i) batch[i] = read(begin + i);
    visit(batch, std::integral_constant<int, kBatch>{});
  }
  for (; begin < end; ++begin) {
    const Entry entry = read(begin);
    visit(&entry, std::integral_constant<int, 1>{});
  }
}

template <class Read>
void Count(Read read, int64_t begin, int64_t end, Digit digit, uint32_t* counts) {
  InBatches(read, begin, end, [=](const Entry* batch, auto size) {
    for (int i = 0; i < size; ++i) ++counts[digit.Of(batch[i])];
  });
}

template <class Read>
void Scatter(Read read, int64_t begin, int64_t end, Digit digit, uint32_t* offsets, Entry* out) {
  InBatches(read, begin, end, [=](const Entry* batch, auto size) {
    uint32_t places[size()];
    for (int i = 0; i < size; ++i) places[i] = offsets[digit.Of(batch[i])]++;
    for (int i = 0; i < size; ++i) out[places[i]] = batch[i];
    // There are too many streams of writes for the processor to follow.
    for (int i = 0; i < size; ++i) PrefetchNextLine(out + places[i]);
  });
}

// One stable counting-sort pass. `read(i)` gives the ith entry.
template <class Read>
void RadixPass(Read read, Chunks chunks, Digit digit, Entry* out, Team& team) {
  const uint32_t values = digit.Values();
  std::vector<uint32_t> offsets(chunks.count * values);
  team.ForEach(chunks.count, [&](int64_t chunk) {
    Count(read, chunks.Begin(chunk), chunks.Begin(chunk + 1), digit, &offsets[chunk * values]);
  });
  for (uint32_t value = 0, total = 0; value < values; ++value) {
    for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
      total += std::exchange(offsets[chunk * values + value], total);
    }
  }
  team.ForEach(chunks.count, [&](int64_t chunk) {
    Scatter(read, chunks.Begin(chunk), chunks.Begin(chunk + 1), digit, &offsets[chunk * values],
            out);
  });
}

// The largest id when read as unsigned, which makes a negative id larger than any valid one.
template <class Index>
uint64_t LargestId(const Index* ids, Chunks chunks, Team& team) {
  std::vector<uint64_t> largest(chunks.count);
  team.ForEach(chunks.count, [&](int64_t chunk) {
    RunOn(team.isa(), [&](auto) {
      uint64_t value = 0;
      for (int64_t i = chunks.Begin(chunk), end = chunks.Begin(chunk + 1); i < end; ++i) {
        value = std::max(value, static_cast<uint64_t>(ids[i]));
      }
      largest[chunk] = value;
    });
  });
  return *std::max_element(largest.begin(), largest.end());
}

}  // namespace

template <class Index>
int64_t SortedIds::Sort(const Index* ids, int64_t count, int64_t max_id, Team& team) {
  size_ = 0;
  wide_ids_.clear();
  if (count == 0) return -1;
  const uint64_t largest = LargestId(ids, Chunks(count, team), team);
  if (max_id < 0 || largest > static_cast<uint64_t>(max_id)) {
    return std::find_if(ids, ids + count, [&](Index id) { return id < 0 || id > max_id; }) - ids;
  }
  size_ = count;
  if (BitWidth(largest) <= 32) {
    RadixSort(ids, std::max(BitWidth(largest), 1), team);
  } else {
    SortWide(ids);
  }
  return -1;
}

// Least significant digit first: each thread has an equal share whatever the ids' distribution.
template <class Index>
void SortedIds::RadixSort(const Index* ids, int bits, Team& team) {
  const Chunks chunks(size_, team);
  // Counters must be fewer than entries, or clearing and summing them is most of the work.
  const int widest = std::clamp(BitWidth(size_ / chunks.count) - 2, 4, kMaxDigitBits);
  const int passes = (bits + widest - 1) / widest;
  const int digit_bits = (bits + passes - 1) / passes;

  storage_.reset(new Entry[size_ * std::min(passes, 2)]);
  entries_ = storage_.get();
  Entry* spare = entries_ + size_;
  const auto read_ids = [ids](int64_t i) {
    return Entry{static_cast<uint32_t>(ids[i]), static_cast<uint32_t>(i)};
  };
  RadixPass(read_ids, chunks, {0, digit_bits}, entries_, team);
  for (int shift = digit_bits; shift < bits; shift += digit_bits) {
    const auto read_entries = [from = entries_](int64_t i) { return from[i]; };
    RadixPass(read_entries, chunks, {shift, digit_bits}, spare, team);
    std::swap(entries_, spare);
  }
}

template <class Index>
void SortedIds::SortWide(const Index* ids) {
  std::vector<std::pair<int64_t, uint32_t>> pairs(size_);
  for (int64_t i = 0; i < size_; ++i) pairs[i] = {ids[i], static_cast<uint32_t>(i)};
  std::sort(pairs.begin(), pairs.end());
  storage_.reset(new Entry[size_]);
  entries_ = storage_.get();
  for (int64_t i = 0; i < size_; ++i) {
    if (i == 0 || pairs[i].first != pairs[i - 1].first) wide_ids_.push_back(pairs[i].first);
    entries_[i] = {static_cast<uint32_t>(wide_ids_.size() - 1), pairs[i].second};
  }
}

template int64_t SortedIds::Sort(const int32_t*, int64_t, int64_t, Team&);
template int64_t SortedIds::Sort(const int64_t*, int64_t, int64_t, Team&);

}  // namespace tf_sparse
