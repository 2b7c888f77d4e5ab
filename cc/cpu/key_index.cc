#include "cc/cpu/key_index.h"

#include <algorithm>
#include <cstring>

#include "cc/core/key_rows.h"
#include "cc/cpu/buffers.h"
#include "cc/cpu/sum_rows.h"

namespace tf_sparse {
namespace {

constexpr int64_t kTaskKeys = 1024, kRowsAhead = 12;

// Calls body(begin, end) on runs of at most kTaskKeys, on several threads if there are enough.
template <class Body>
void InTasks(int64_t count, Team& team, const Body& body) {
  team.ForEachIf(count > 2 * kTaskKeys, (count + kTaskKeys - 1) / kTaskKeys, [&](int64_t task) {
    body(task * kTaskKeys, std::min((task + 1) * kTaskKeys, count));
  });
}

// Some of a batch's keys, in a batch of their own.
struct KeyList {
  void Add(Keys from, int64_t i) {
    words.insert(words.end(), from.data + i * from.words, from.data + (i + 1) * from.words);
  }
  Keys Like(Keys from) const {
    return {words.data(), static_cast<int64_t>(words.size()) / from.words, from.words};
  }

  std::vector<int64_t> words;
};

void WriteInitialRow(const KeyTable& table, int64_t key, const ShardArrays& arrays, Isa isa,
                     void* row) {
  const int64_t width = arrays.weights.row_bytes / ElementBytes(arrays.storage);
  WriteInitialRow(table.rules.initializer, InitialHash(table.ledger.seed, key), arrays.storage,
                  width, isa, row);
}

}  // namespace

// Writes the place of each key from `begin` on, starting at places[0]. Memory latency bounds this:
// a key needs its bucket and then its record, so each is fetched for a whole batch before any use.
void KeyIndex::FindPlaces(Set set, Keys keys, int64_t begin, int64_t end, int64_t* places) const {
  constexpr int64_t kBatch = 64;
  const KeySet* sets[kBatch];
  uint64_t hashes[kBatch];
  for (; begin < end; begin += kBatch, places += kBatch) {
    const int64_t count = std::min(kBatch, end - begin);
    for (int64_t i = 0; i < count; ++i) {
      sets[i] = &(tables[keys.Table(begin + i)].*set);
      hashes[i] = HashOf(keys.Key(begin + i));
      __builtin_prefetch(sets[i]->map().Home(hashes[i]));
    }
    for (int64_t i = 0; i < count; ++i) {
      places[i] = sets[i]->map().Guess(hashes[i]);
      if (places[i] >= 0) __builtin_prefetch(&(*sets[i])[places[i]]);
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t key = keys.Key(begin + i);
      if (places[i] < 0 || (*sets[i])[places[i]].key != key)
        places[i] = sets[i]->Find(key, hashes[i]);
    }
  }
}

void KeyIndex::FindPlaces(Set set, Keys keys, int64_t* places, Team& team) const {
  InTasks(keys.count, team,
          [&](int64_t begin, int64_t end) { FindPlaces(set, keys, begin, end, places + begin); });
}

void KeyIndex::Find(Keys keys, int64_t* rows, Team& team) const {
  FindPlaces(&KeyTable::held, keys, rows, team);
  for (int64_t i = 0; i < keys.count; ++i) {
    if (rows[i] >= 0) rows[i] += tables[keys.Table(i)].rules.first_row;
  }
}

void KeyIndex::Read(Keys keys, const ShardArrays& arrays, bool training, bool marks, void* found,
                    Team& team) const {
  const int64_t mark_bytes = marks ? ElementBytes(arrays.storage) : 0;
  const RowArray from = arrays.weights, to{found, from.row_bytes + mark_bytes};
  InTasks(keys.count, team, [&](int64_t begin, int64_t end) {
    int64_t places[kTaskKeys];
    FindPlaces(&KeyTable::held, keys, begin, end, places);
    const auto source = [&](int64_t i) {
      return from.Row(tables[keys.Table(i)].rules.first_row + places[i - begin]);
    };
    for (int64_t i = begin; i < end; ++i) {
      if (const int64_t later = i + kRowsAhead; later < end && places[later - begin] >= 0) {
        PrefetchBytes(source(later), from.row_bytes);
      }
      const KeyTable& table = tables[keys.Table(i)];
      if (places[i - begin] >= 0) {
        std::memcpy(to.Row(i), source(i), from.row_bytes);
      } else if (training && table.rules.trains_newcomers()) {
        WriteInitialRow(table, keys.Key(i), arrays, team.isa(), to.Row(i));
      } else {
        std::memset(to.Row(i), 0, to.row_bytes);
        continue;
      }
      if (marks) std::memset(to.Row(i) + from.row_bytes, kMarkByte, mark_bytes);
    }
  });
}

std::vector<int64_t> KeyIndex::Counts(Keys keys) const {
  std::vector<int64_t> counts;
  for (const KeyTable& table : tables) counts.push_back(table.held.open() + table.waiting.open());
  if (keys.words == 1) counts[0] += keys.count;
  for (int64_t i = 0; keys.words == 2 && i < keys.count; ++i) ++counts[keys.Table(i)];
  return counts;
}

std::vector<int64_t> KeyIndex::Excess(Keys keys, const int64_t* occurrences) const {
  const auto keep_excess = [&](std::vector<int64_t>& counts) {
    for (size_t t = 0; t < tables.size(); ++t) counts[t] *= counts[t] > tables[t].ledger.limit;
  };
  // Usually the keys would fit even if all were distinct.
  std::vector<int64_t> at_most = Counts(keys);
  keep_excess(at_most);
  if (*std::max_element(at_most.begin(), at_most.end()) == 0) return at_most;

  KeyList doubtful;
  for (int64_t i = 0; i < keys.count; ++i) {
    if (at_most[keys.Table(i)] > 0 && (!occurrences || occurrences[i] > 0)) doubtful.Add(keys, i);
  }
  keys = doubtful.Like(keys);
  std::vector<int64_t> counts = Counts({});
  const std::vector<int64_t> before = counts;
  for (int32_t i : GroupKeys(keys, MakeBuffer<int32_t>(keys.count).get())) {
    const auto is_open_in = [key = keys.Key(i)](const KeySet& set) {
      const int64_t place = set.Find(key, HashOf(key));
      return place >= 0 && set.IsOpen(place);
    };
    const int64_t t = keys.Table(i);
    counts[t] += before[t] == 0 || !(is_open_in(tables[t].held) || is_open_in(tables[t].waiting));
  }
  keep_excess(counts);
  return counts;
}

void KeyIndex::Update(Keys keys, const int64_t* occurrences, const std::vector<bool>& ends,
                      const Starter& start, int64_t* rows, Team& team) {
  const auto count_of = [&](int64_t i) {
    return occurrences ? std::clamp<int64_t>(occurrences[i], 0, Stamp::kMaxCount) : 1;
  };
  FindPlaces(&KeyTable::held, keys, rows, team);
  KeyList missing;
  std::vector<int32_t> positions;  // of the missing keys, in `keys`
  std::vector<int32_t> drawn;      // likewise
  for (int64_t i = 0; i < keys.count; ++i) {
    if (const int64_t later = i + 2 * kRowsAhead; later < keys.count && rows[later] >= 0) {
      __builtin_prefetch(&tables[keys.Table(later)].held[rows[later]], 1);
    }
    KeyTable& table = tables[keys.Table(i)];
    table.traffic.occurrences += count_of(i);
    if (count_of(i) == 0) {
      drawn.push_back(i);
    } else if (rows[i] >= 0) {
      table.held.Touch(rows[i], count_of(i));
      rows[i] += table.rules.first_row;
    } else {
      table.traffic.unknown += count_of(i);
      missing.Add(keys, i);
      positions.push_back(i);
    }
  }

  const Keys absent = missing.Like(keys);
  const Buffer<int32_t> groups = MakeBuffer<int32_t>(absent.count);
  KeyList list;
  for (int32_t first : GroupKeys(absent, groups.get())) list.Add(absent, first);
  const Keys distinct = list.Like(keys);
  std::vector<int64_t> waiting_places(distinct.count), numbers;  // within its table's newcomers
  FindPlaces(&KeyTable::waiting, distinct, waiting_places.data(), team);
  std::vector<std::vector<Newcomer>> newcomers(tables.size());
  for (int64_t i = 0; i < distinct.count; ++i) {
    numbers.push_back(newcomers[distinct.Table(i)].size());
    newcomers[distinct.Table(i)].push_back({distinct.Key(i), 0, waiting_places[i]});
  }
  const auto newcomer = [&](int64_t i) -> Newcomer& {
    return newcomers[absent.Table(i)][numbers[groups[i]]];
  };
  for (int64_t i = 0; i < absent.count; ++i) newcomer(i).occurrences += count_of(positions[i]);

  team.ForEachIf(distinct.count > kTaskKeys && tables.size() > 1, tables.size(),
                 [&](int64_t t) { tables[t].Admit(newcomers[t], ends[t]); });
  for (size_t t = 0; t < tables.size(); ++t) {
    std::vector<int64_t> places;
    for (const Newcomer& candidate : newcomers[t]) {
      if (candidate.place >= 0) places.push_back(candidate.place);
    }
    start(t, places, team);
  }
  for (int64_t i = 0; i < absent.count; ++i) {
    const KeyRules& rules = tables[absent.Table(i)].rules;
    rows[positions[i]] = rules.trains_newcomers() ? rules.first_row + newcomer(i).place : -1;
  }
  for (int32_t i : drawn) {
    const KeyTable& table = tables[keys.Table(i)];
    const int64_t place = rows[i];
    const bool is_held =
        place >= 0 && !table.held[place].is_free() && table.held[place].key == keys.Key(i);
    rows[i] = is_held ? table.rules.first_row + place : -1;
  }
}

void KeyIndex::Start(int64_t number, const std::vector<int64_t>& places, const ShardArrays& arrays,
                     Team& team) const {
  const KeyTable& table = tables[number];
  InTasks(places.size(), team, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = table.rules.first_row + places[i];
      const int64_t later = table.rules.first_row + places[std::min(i + 2, end - 1)];
      PrefetchBytes(arrays.weights.Row(later), arrays.weights.row_bytes);
      WriteInitialRow(table, table.held[places[i]].key, arrays, team.isa(),
                      arrays.weights.Row(row));
      for (const StateArray& state : arrays.states) {
        PrefetchBytes(state.rows.Row(later), state.rows.row_bytes);
        std::copy(state.fresh_row.begin(), state.fresh_row.end(), state.rows.Row(row));
      }
    }
  });
}

}  // namespace tf_sparse
