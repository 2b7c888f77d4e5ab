// One dynamic table's part of one shard: which keys it holds, and which wait to be admitted.
#ifndef TF_SPARSE_CC_CPU_KEY_TABLE_H_
#define TF_SPARSE_CC_CPU_KEY_TABLE_H_

#include <cstdint>
#include <vector>

#include "cc/cpu/initial_rows.h"
#include "cc/cpu/key_set.h"

namespace tf_sparse {

struct KeyRules {
  // Whether a key is trained from its initial row even in the update that admits it.
  bool trains_newcomers() const { return min_count == 1 && !learns_unknown; }

  int64_t first_row = 0;  // in the shard; a key's row is this plus its place
  int64_t room = 0;       // its rows there, below 2^31
  int64_t min_count = 1;
  int64_t ttl = 0;  // 0: for ever
  bool evicts_by_count = false;
  Initializer initializer;
  bool learns_unknown =
      false;  // whether the caller has a row of its own for keys that are not held
  bool keeps_strings = false;
};

// What must be saved beside the keys.
struct Ledger {
  int64_t limit = 0;  // the most keys that it may hold, up to the room
  int64_t seed = 0;
  int64_t clock = 0;  // the updates so far
  int64_t admitted = 0, expired = 0, evicted = 0;
};

// Sums over the updates since the variable was made. No file holds them.
struct KeyTraffic {
  int64_t updates = 0, distinct = 0;
  int64_t occurrences = 0, unknown = 0;  // of all keys, and of those that were not held
};

// A distinct key of an update that is not held yet.
struct Newcomer {
  int64_t key, occurrences;
  int64_t waiting_place;  // or -1
  int64_t place = -1;     // once it is admitted
};

class KeyTable {
 public:
  static constexpr int64_t kWaitingPerRow = 2;

  // Makes a table without keys.
  KeyTable(const KeyRules& rules, const Ledger& ledger);

  // Admits an update's newcomers, or lets them wait. Its held keys must have been touched, and with
  // the newcomers it may have at most ledger.limit open keys. Unless the update `ends`, the next
  // call belongs to it too.
  void Admit(std::vector<Newcomer>& newcomers, bool ends);

  // Makes distinct keys held, as if the last update had touched them, and lists the places that
  // were added. Returns whether they fit. If they do not, or without a list, it changes nothing.
  bool Include(const std::vector<int64_t>& keys, std::vector<int64_t>* added);

  // Forgets the keys that are dated `date` or earlier.
  void Expire(int64_t date);

  // Ends the update under way, whether or not it has any key.
  void EndUpdate();

  // Forgets a key, whether it is held or waits.
  void Drop(int64_t key);

  // Adds a saved key, unless it is here or has expired. In a full table the oldest key gives way,
  // which may be this one. Returns its place, or -1.
  int64_t Restore(Record record, int64_t wanted_place, bool waits);

  KeyRules rules;
  Ledger ledger;
  KeyTraffic traffic;
  KeySet held, waiting;

 private:
  void MakeRoom(int64_t count);
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_TABLE_H_
