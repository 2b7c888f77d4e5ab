#include "cc/cpu/sort_ids.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <type_traits>
#include <utility>

namespace tf_sparse {
namespace {

// Below this a chunk takes less time than handing it to another thread.
constexpr int64_t kMinChunk = 8192;
// A pass writes to one cache line for each digit value, and these must stay in the L2 cache.
constexpr int kMaxDigitBits = 12;

int BitWidth(uint64_t value) { return value == 0 ? 0 : 64 - __builtin_clzll(value); }

void PrefetchNextLine(const Entry* entry) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(entry) + 64), 1);
}

// A digit of the key's distance from the least.
struct Digit {
  uint32_t Of(Entry entry) const { return (entry.key - least) >> shift & (Values() - 1); }
  uint32_t Values() const { return 1u << bits; }

  uint32_t least;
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

// One stable counting-sort pass. `read(i)` gives the ith entry.
template <class Read>
void RadixPass(Read read, int64_t count, Digit digit, Entry* out) {
  uint32_t offsets[1 << kMaxDigitBits];
  std::fill_n(offsets, digit.Values(), 0);
  InBatches(read, 0, count, [&offsets, digit](const Entry* batch, auto size) {
    for (int i = 0; i < size; ++i) ++offsets[digit.Of(batch[i])];
  });
  std::exclusive_scan(offsets, offsets + digit.Values(), offsets, uint32_t{0});
  InBatches(read, 0, count, [&offsets, digit, out](const Entry* batch, auto size) {
    uint32_t places[size()];
    for (int i = 0; i < size; ++i) places[i] = offsets[digit.Of(batch[i])]++;
    for (int i = 0; i < size; ++i) out[places[i]] = batch[i];
    // There are too many streams of writes for the processor to follow.
    for (int i = 0; i < size; ++i) PrefetchNextLine(out + places[i]);
  });
}

// Ids [begin, end), and their range when read as unsigned, which makes a negative id larger than
// any valid one.
struct Run {
  int64_t begin, end;
  uint64_t least = ~uint64_t{0}, largest = 0;
};

// The most runs such that each one's ids are below the next one's, cut only where we have looked.
template <class Index>
std::vector<Run> AscendingRuns(const Index* ids, int64_t count, std::vector<int64_t> cuts,
                               Team& team) {
  constexpr int64_t kMaxPiece = 4 * kMinChunk;
  std::vector<Run> pieces, runs;
  cuts.push_back(count);
  for (int64_t at = 0, i = 0; at < count; at = pieces.back().end) {
    while (cuts[i] <= at) ++i;
    pieces.push_back({at, std::min({at + kMaxPiece, cuts[i], count})});
  }
  team.ForEachIf(count > kMinChunk, pieces.size(), [&](int64_t index) {
    RunOn(team.isa(), [&](auto) {
      Run piece = pieces[index];
      for (int64_t i = piece.begin; i < piece.end; ++i) {
        piece.least = std::min(piece.least, static_cast<uint64_t>(ids[i]));
        piece.largest = std::max(piece.largest, static_cast<uint64_t>(ids[i]));
      }
      pieces[index] = piece;
    });
  });
  for (Run run : pieces) {
    for (; !runs.empty() && runs.back().largest >= run.least; runs.pop_back()) {
      const Run earlier = runs.back();
      run = {earlier.begin, run.end, std::min(earlier.least, run.least),
             std::max(earlier.largest, run.largest)};
    }
    runs.push_back(run);
  }
  return runs;
}

// What one thread sorts: those ids of a run that lie in a range.
struct Share {
  Run run;
  uint32_t least, largest;
};

// Cuts the run's range into at most `count` that hold about as many ids, going by a sample.
//
// Each thread then reads all the ids, but writes only its own part of the result. Threads that
// share every pass instead send each entry from cache to cache, which can take twice as long.
template <class Index>
void AddShares(const Index* ids, const Run& run, int64_t count, std::vector<Share>* shares) {
  constexpr int64_t kSamplesEach = 128;
  std::vector<uint32_t> sample(count > 1 ? count * kSamplesEach : 0);
  std::minstd_rand random;  // a fixed stride could meet only some columns of a matrix
  for (uint32_t& id : sample) id = ids[run.begin + random() % (run.end - run.begin)];
  std::sort(sample.begin(), sample.end());
  uint32_t least = run.least;
  for (int64_t i = 1; i < count; ++i) {
    const uint32_t next = sample[i * kSamplesEach];
    if (next > least) shares->push_back({run, std::exchange(least, next), next - 1});
  }
  shares->push_back({run, least, static_cast<uint32_t>(run.largest)});
}

// Sorts a share into its place among all the entries, by the least significant digit first.
template <class Index>
void SortShare(const Index* ids, const int32_t* labels, Share share, Entry* entries, Isa isa) {
  const Run run = share.run;
  const uint32_t least = share.least, spread = share.largest - share.least;
  const bool is_whole = spread == run.largest - run.least;
  int64_t below = 0, size = run.end - run.begin;
  if (!is_whole) {
    RunOn(isa, [&](auto) {
      uint32_t lower = 0, within = 0;
      for (int64_t i = run.begin; i < run.end; ++i) {
        lower += static_cast<uint32_t>(ids[i]) < least;
        within += static_cast<uint32_t>(ids[i]) - least <= spread;
      }
      below = lower, size = within;
    });
  }
  const int bits = std::max(BitWidth(spread), 1);
  // Counters must be fewer than entries, or clearing and summing them is most of the work.
  const int widest = std::clamp(BitWidth(size) - 2, 4, kMaxDigitBits);
  const int passes = (bits + widest - 1) / widest;
  Digit digit{least, 0, (bits + passes - 1) / passes};

  const Buffer<Entry> buffer = MakeBuffer<Entry>(size);
  Entry *written = entries + run.begin + below, *spare = buffer.get();
  if (passes % 2 == 0) std::swap(written, spare);
  const auto read_ids = [ids, labels, begin = run.begin](int64_t i) {
    return Entry{static_cast<uint32_t>(ids[begin + i]),
                 static_cast<uint32_t>(labels ? labels[begin + i] : begin + i)};
  };
  if (is_whole) {
    RadixPass(read_ids, size, digit, written);
  } else {
    for (int64_t i = 0, kept = 0; kept < size; ++i) {
      const Entry entry = spare[kept] = read_ids(i);
      kept += entry.key - least <= spread;
    }
    RadixPass([spare](int64_t i) { return spare[i]; }, size, digit, written);
  }
  for (int pass = 1; pass < passes; ++pass) {
    digit.shift += digit.bits;
    RadixPass([written](int64_t i) { return written[i]; }, size, digit, spare);
    std::swap(written, spare);
  }
}

}  // namespace

template <class Index>
int64_t SortedIds::Sort(const Index* ids, int64_t count, int64_t max_id, Team& team,
                        const std::vector<int64_t>& cuts, const int32_t* labels) {
  size_ = 0;
  wide_ids_.clear();
  if (count == 0) return -1;
  const std::vector<Run> runs = AscendingRuns(ids, count, cuts, team);
  if (max_id < 0 || runs.back().largest > static_cast<uint64_t>(max_id)) {
    return std::find_if(ids, ids + count, [&](Index id) { return id < 0 || id > max_id; }) - ids;
  }
  size_ = count;
  entries_ = MakeBuffer<Entry>(count);
  if (BitWidth(runs.back().largest) > 32) {
    SortWide(ids, labels);
    return -1;
  }
  // A run that would keep one thread busy long after the others is shared among them all.
  std::vector<Share> shares;
  for (const Run& run : runs) {
    const int64_t size = run.end - run.begin, threads = team.threads();
    const bool is_long = size * 2 * threads > count;
    AddShares(ids, run, is_long ? std::min(size / kMinChunk, threads) : 1, &shares);
  }
  team.ForEachIf(count > kMinChunk, shares.size(),
                 [&](int64_t i) { SortShare(ids, labels, shares[i], entries_.get(), team.isa()); });
  return -1;
}

template <class Index>
void SortedIds::SortWide(const Index* ids, const int32_t* labels) {
  std::vector<std::pair<int64_t, uint32_t>> pairs(size_);
  for (int64_t i = 0; i < size_; ++i) pairs[i] = {ids[i], static_cast<uint32_t>(i)};
  std::sort(pairs.begin(), pairs.end());
  for (int64_t i = 0; i < size_; ++i) {
    if (i == 0 || pairs[i].first != pairs[i - 1].first) wide_ids_.push_back(pairs[i].first);
    entries_[i] = {static_cast<uint32_t>(wide_ids_.size() - 1),
                   labels ? labels[pairs[i].second] : pairs[i].second};
  }
}

template int64_t SortedIds::Sort(const int32_t*, int64_t, int64_t, Team&,
                                 const std::vector<int64_t>&, const int32_t*);
template int64_t SortedIds::Sort(const int64_t*, int64_t, int64_t, Team&,
                                 const std::vector<int64_t>&, const int32_t*);

}  // namespace tf_sparse
