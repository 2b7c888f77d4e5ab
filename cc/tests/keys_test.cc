#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <tuple>

#include "cc/cpu/key_index.h"
#include "cc/tests/check.h"
#include "cc/tests/inputs.h"

namespace tf_sparse {
namespace {

constexpr int64_t kWidth = 3;

// Two tables with the same rules, and one array of state.
struct Shard {
  Shard(int64_t room, int64_t min_count, int64_t ttl, bool by_count)
      : weights(2 * room * kWidth), state(2 * room) {
    for (int64_t t = 0; t < 2; ++t) {
      const Initializer initializer{Distribution::kUniform, 1, 2};
      index.tables.emplace_back(KeyRules{t * room, room, min_count, ttl, by_count, initializer},
                                Ledger{room, t});
    }
    arrays = {{weights.data(), kWidth * sizeof(float)},
              Storage::kFloat32,
              {{{state.data(), sizeof(int32_t)}, std::vector<char>(sizeof(int32_t))}}};
  }

  KeyIndex index;
  std::vector<float> weights;
  std::vector<int32_t> state;
  ShardArrays arrays;
  const Starter start = [this](int64_t table, const std::vector<int64_t>& places, Team& team) {
    index.Start(table, places, arrays, team);
  };
};

struct Known {
  int64_t date = 0, count = 0, since_admission = 0;
};

// One table's rules, on sorted maps.
struct Reference {
  void Update(const std::map<int64_t, int64_t>& occurrences, const KeyRules& rules) {
    if (occurrences.empty()) return;
    ++clock;
    for (const auto& [key, n] : occurrences) {
      const bool takes_step = held.count(key) || rules.min_count == 1;
      Known known = held.count(key) ? held[key] : waiting[key];
      waiting.erase(key);
      known = {clock, known.count + n, known.since_admission};
      if (takes_step) known.since_admission += n;
      (known.count >= rules.min_count ? held : waiting)[key] = known;
    }
    Trim(held, rules.room, rules.ttl, rules.evicts_by_count);
    Trim(waiting, 2 * rules.room, rules.ttl, false);
  }

  void Trim(std::map<int64_t, Known>& keys, size_t most, int64_t ttl, bool by_count) {
    std::vector<std::tuple<bool, int64_t, int64_t, int64_t>> ranked;
    for (const auto& [key, known] : keys) {
      const bool live = ttl == 0 || known.date > clock - ttl;
      ranked.emplace_back(known.date == clock,
                          !live      ? -1
                          : by_count ? known.count
                                     : known.date,
                          by_count ? known.date : known.count, key);
    }
    std::sort(ranked.begin(), ranked.end());
    for (const auto& [open, first, second, key] : ranked) {
      if (first < 0 || keys.size() > most) keys.erase(key);
    }
  }

  int64_t clock = 0;
  std::map<int64_t, Known> held, waiting;
};

// Keys that drift, each followed by a table's number. They are multiples of 2^32 around zero.
std::vector<int64_t> Batch(int64_t count, int64_t spread, int64_t step) {
  std::vector<int64_t> words;
  for (int64_t id : SkewedIds(count, spread)) {
    words.push_back((id + step * spread / 50 - spread) * (int64_t{1} << 32));
    words.push_back(generator() % 2);
  }
  return words;
}

void CheckHistory(int64_t room, int64_t min_count, int64_t ttl, bool by_count, int threads) {
  Shard shard(room, min_count, ttl, by_count);
  Reference references[2];
  Team team(threads, ScheduleOnNewThread);
  for (int64_t step = 0; step < (room > 1000 ? 25 : 200); ++step) {
    const std::vector<int64_t> words = Batch(generator() % (4 * room), 40 * room, step);
    const Keys keys{words.data(), static_cast<int64_t>(words.size()) / 2, 2};
    std::map<int64_t, int64_t> occurrences[2];
    for (int64_t i = 0; i < keys.count; ++i) ++occurrences[keys.Table(i)][keys.Key(i)];
    const std::vector<int64_t> excess = shard.index.Excess(keys);
    for (int t : {0, 1}) {
      const int64_t distinct = occurrences[t].size();
      CHECK(excess[t] == (distinct > room ? distinct : 0));
    }
    if (excess[0] || excess[1]) continue;
    std::vector<int64_t> rows(keys.count);
    const std::vector<int64_t> counts = shard.index.Counts(keys);
    shard.index.Update(keys, nullptr, {counts[0] > 0, counts[1] > 0}, shard.start, rows.data(),
                       team);
    for (int64_t row : rows) {
      if (row >= 0) ++shard.state[row];
    }
    for (int t : {0, 1}) {
      const KeyTable& table = shard.index.tables[t];
      references[t].Update(occurrences[t], table.rules);
      CHECK(table.held.size() == static_cast<int64_t>(references[t].held.size()));
      CHECK(table.waiting.size() == static_cast<int64_t>(references[t].waiting.size()));
      for (const auto& [key, known] : references[t].held) {
        const int64_t place = table.held.Find(key, HashOf(key));
        CHECK(place >= 0 &&
              table.held[place].stamp.bits == Stamp::Of(known.date, known.count).bits);
        CHECK(shard.state[t * room + place] == known.since_admission);
      }
    }
  }
  const Ledger& ledger = shard.index.tables[0].ledger;
  CHECK(ledger.evicted + ledger.expired > 0);
}

TEST(AnIndexFollowsItsRules) {
  for (bool by_count : {false, true}) {
    for (int64_t room : {1, 17, 300}) {
      CheckHistory(room, 1, 0, by_count, 1);
      CheckHistory(room, 2, 20, by_count, 1);
    }
    CheckHistory(5000, 1 + by_count, 8, by_count, 3);
  }
}

TEST(ALookupBesideUpdatesSeesOnlyItsOwnRows) {
  Shard shard(3000, 1, 0, false);
  std::shared_mutex lock;  // as the variable's is
  std::atomic<bool> done{false};
  const std::vector<int64_t> words = Batch(3000, 100000, 3);
  const Keys asked{words.data(), 3000, 2};
  const auto read = [&] {
    Team team(2, ScheduleOnNewThread);
    std::vector<float> found(asked.count * kWidth);
    const std::shared_lock reading(lock);
    shard.index.Read(asked, shard.arrays, true, false, found.data(), team);
    return found;
  };
  const std::vector<float> initial = read();  // which no update here changes
  const auto reader = [&] {
    for (; !done; std::this_thread::sleep_for(std::chrono::milliseconds(2)))
      CHECK(read() == initial);
  };
  std::thread first(reader), second(reader);
  Team team(2, ScheduleOnNewThread);
  std::vector<int64_t> rows(3000);
  for (int64_t step = 0; step < 30; ++step) {
    const std::vector<int64_t> batch = Batch(3000, 100000, step % 10);
    const std::unique_lock writing(lock);
    shard.index.Update({batch.data(), 3000, 2}, nullptr, {true, true}, shard.start, rows.data(),
                       team);
  }
  done = true;
  first.join(), second.join();
  CHECK(shard.index.tables[0].ledger.evicted > 0);
}

TEST(RegularKeysSpreadOverShardsAndBuckets) {
  constexpr int64_t kKeys = 70000, kBuckets = kKeys / 7;
  for (uint64_t stride : {uint64_t{1}, uint64_t{1000}, uint64_t{1} << 32, uint64_t{1} << 46}) {
    std::vector<int64_t> load(kBuckets), owned(7);
    for (uint64_t i = 0; i < kKeys; ++i) {
      ++load[Reduce(Scramble(i * stride), kBuckets)];
      ++owned[OwnerOf(i * stride, 7)];
    }
    // Random keys overfill 2.7% of the buckets.
    const auto overfull = [](int64_t keys) { return keys > KeyMap::kBucketSlots; };
    CHECK(std::count_if(load.begin(), load.end(), overfull) < kBuckets / 30);
    for (int64_t count : owned) CHECK(std::abs(count - kKeys / 7) < 400);
  }
}

TEST(GroupsAreNumberedByFirstOccurrence) {
  const int64_t words[] = {5, 0, 5, 1, INT64_MIN, 0, 5, 0, INT64_MIN, 0};
  std::vector<int32_t> groups(5);
  CHECK((GroupKeys({words, 5, 2}, groups.data()) == std::vector<int32_t>{0, 1, 2}));
  CHECK((groups == std::vector<int32_t>{0, 1, 2, 0, 2}));
}

}  // namespace
}  // namespace tf_sparse
