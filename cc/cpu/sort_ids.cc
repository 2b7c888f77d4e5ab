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

// Sorts by the least significant digit first, so each thread has an equal share for any ids.
template <class Index>
void RadixSort(const Index* ids, const int32_t* labels, Run run, Entry* entries, Team& team) {
  const Chunks chunks(run.end - run.begin, team);
  const int bits = std::max(BitWidth(run.largest - run.least), 1);
  // Counters must be fewer than entries, or clearing and summing them is most of the work.
  const int widest = std::clamp(BitWidth(chunks.size / chunks.count) - 2, 4, kMaxDigitBits);
  const int passes = (bits + widest - 1) / widest;
  Digit digit{static_cast<uint32_t>(run.least), 0, (bits + passes - 1) / passes};

  const Buffer<Entry> buffer = MakeBuffer<Entry>(passes > 1 ? chunks.size : 0);
  Entry *written = entries + run.begin, *spare = buffer.get();
  if (passes % 2 == 0) std::swap(written, spare);
  const auto read_ids = [ids, labels, begin = run.begin](int64_t i) {
    return Entry{static_cast<uint32_t>(ids[begin + i]),
                 static_cast<uint32_t>(labels ? labels[begin + i] : begin + i)};
  };
  RadixPass(read_ids, chunks, digit, written, team);
  for (int pass = 1; pass < passes; ++pass) {
    digit.shift += digit.bits;
    RadixPass([from = written](int64_t i) { return from[i]; }, chunks, digit, spare, team);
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
  std::vector<Run> short_runs;
  for (const Run& run : runs) {
    if ((run.end - run.begin) * 2 * team.threads() > count) {
      RadixSort(ids, labels, run, entries_.get(), team);
    } else {
      short_runs.push_back(run);
    }
  }
  team.ForEachIf(count > kMinChunk, short_runs.size(), [&](int64_t i) {
    Team alone(1, nullptr, team.isa());
    RadixSort(ids, labels, short_runs[i], entries_.get(), alone);
  });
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
