#include "cc/cpu/key_table.h"

#include <algorithm>
#include <utility>

namespace tf_sparse {
namespace {

int64_t PlaceOf(const KeySet& set, int64_t key) { return set.Find(key, HashOf(key)); }

}  // namespace

KeyTable::KeyTable(const KeyRules& rules, const Ledger& ledger)
    : rules(rules),
      ledger(ledger),
      held(rules.room, rules.evicts_by_count, ledger.clock),
      waiting(rules.min_count > 1 ? kWaitingPerRow * rules.room : 0, false, ledger.clock) {
  if (rules.keeps_strings) held.strings.emplace(rules.room);
}

void KeyTable::MakeRoom(int64_t count) {
  const int64_t excess = std::max<int64_t>(held.size() + count - ledger.limit, 0);
  held.Evict(excess);
  ledger.evicted += excess;
}

void KeyTable::Admit(std::vector<Newcomer>& newcomers, bool ends) {
  int64_t admitted = 0, first_seen = 0;
  for (Newcomer& newcomer : newcomers) {
    if (newcomer.waiting_place >= 0) {
      waiting.Touch(newcomer.waiting_place, newcomer.occurrences);
      newcomer.occurrences = waiting[newcomer.waiting_place].stamp.count();
      if (newcomer.occurrences >= rules.min_count) waiting.Erase(newcomer.waiting_place);
    }
    admitted += newcomer.occurrences >= rules.min_count;
    first_seen += newcomer.occurrences < rules.min_count && newcomer.waiting_place < 0;
  }
  // Expired keys go first, so that no live key is evicted while one of them takes a row.
  const int64_t date = ledger.clock + 1;
  if (ends && rules.ttl > 0) Expire(date - rules.ttl);
  MakeRoom(admitted);
  waiting.Evict(waiting.size() + first_seen - kWaitingPerRow * ledger.limit);

  constexpr size_t kAhead = 8;
  for (size_t i = 0; i < newcomers.size(); ++i) {
    if (i + kAhead < newcomers.size()) {
      const Newcomer& later = newcomers[i + kAhead];
      const KeySet& set = later.occurrences >= rules.min_count ? held : waiting;
      __builtin_prefetch(set.map().Home(HashOf(later.key)));
    }
    Newcomer& newcomer = newcomers[i];
    const Record record{newcomer.key, Stamp::Of(date, newcomer.occurrences)};
    if (newcomer.occurrences >= rules.min_count) {
      newcomer.place = held.Insert(record);
      continue;
    }
    if (newcomer.waiting_place < 0) waiting.Insert(record);
    if (held.strings) held.strings->Decline(newcomer.key);
  }
  ledger.admitted += admitted;
  if (ends) {
    ++traffic.updates;
    traffic.distinct += held.open() + waiting.open();
    EndUpdate();
  }
}

void KeyTable::Expire(int64_t date) {
  ledger.expired += held.EraseUpTo(date);
  waiting.EraseUpTo(date);
}

void KeyTable::EndUpdate() {
  ++ledger.clock;
  held.EndUpdate();
  waiting.EndUpdate();
}

bool KeyTable::Include(const std::vector<int64_t>& keys, std::vector<int64_t>* added) {
  std::vector<int64_t> missing;
  std::vector<std::pair<int64_t, Stamp>> present;
  int64_t needed = held.open();
  for (int64_t key : keys) {
    const int64_t place = PlaceOf(held, key);
    if (place < 0) missing.push_back(key);
    if (place >= 0) present.emplace_back(place, held[place].stamp);
    needed += place < 0 || !held.IsOpen(place);
  }
  if (needed > ledger.limit) return false;
  if (added == nullptr) return true;
  for (const auto& [place, stamp] : present) held.Touch(place, 0);  // so that none is evicted
  MakeRoom(missing.size());
  for (const auto& [place, stamp] : present) {
    held.Restamp(place, Stamp::Of(std::max(stamp.date(), ledger.clock), stamp.count()));
  }
  for (int64_t key : missing) {
    Drop(key);
    added->push_back(held.Insert({key, Stamp::Of(ledger.clock, rules.min_count)}));
  }
  ledger.admitted += missing.size();
  return true;
}

void KeyTable::Drop(int64_t key) {
  for (KeySet* set : {&held, &waiting}) {
    if (const int64_t place = PlaceOf(*set, key); place >= 0) set->Erase(place);
  }
  if (held.strings) held.strings->Forget(key);
}

int64_t KeyTable::Restore(Record record, int64_t wanted_place, bool waits) {
  if (waits && rules.min_count == 1) return -1;
  if (PlaceOf(held, record.key) >= 0 || PlaceOf(waiting, record.key) >= 0) return -1;
  if (rules.ttl > 0 && record.stamp.date() <= ledger.clock - rules.ttl) {
    ledger.expired += !waits;
    return -1;
  }
  KeySet& set = waits ? waiting : held;
  if (set.size() >= (waits ? kWaitingPerRow : 1) * ledger.limit) {
    ledger.evicted += !waits;
    const int64_t older = set.Oldest(record.ByAge());
    if (older < 0) return -1;
    set.Erase(older);
  }
  return set.Insert(record, wanted_place);
}

}  // namespace tf_sparse
