// Turns batches of keys into the rows of one shard, for all the dynamic tables stacked in it.
//
// Any number of threads may use the const methods at once. The others need the index to themselves.
// Every key's table number must be that of one of the tables.
#ifndef TF_SPARSE_CC_CPU_KEY_INDEX_H_
#define TF_SPARSE_CC_CPU_KEY_INDEX_H_

#include <cstdint>
#include <functional>
#include <vector>

#include "cc/cpu/key_table.h"
#include "cc/cpu/keys.h"
#include "cc/cpu/team.h"

namespace tf_sparse {

// The shard's rows, or an array of optimizer state for them.
struct RowArray {
  char* Row(int64_t row) const { return static_cast<char*>(data) + row * row_bytes; }

  void* data;
  int64_t row_bytes;
};

struct StateArray {
  RowArray rows;
  std::vector<char> fresh_row;
};

// A shard's weights and state: every array in which a key has a row.
struct ShardArrays {
  RowArray weights;
  Storage storage;
  std::vector<StateArray> states;
};

// Does what KeyIndex::Start does, wherever the rows lie.
using Starter = std::function<void(int64_t table, const std::vector<int64_t>& places, Team&)>;

class KeyIndex {
 public:
  // Writes each key's row, or -1.
  void Find(Keys keys, int64_t* rows, Team& team) const;

  // Copies out each key's row. A key that is not held reads zeros, or if `training` and its table
  // trains newcomers, its initial row. With `marks`, each row is followed by one more element,
  // which is zero only after such zeros.
  void Read(Keys keys, const ShardArrays& arrays, bool training, bool marks, void* found,
            Team& team) const;

  // For each table, how many keys the update would have with these, repeated ones included.
  std::vector<int64_t> Counts(Keys keys) const;

  // For each table, the number of distinct keys that the update would have with these, if that is
  // above its limit, and otherwise 0. `occurrences` are as for Update.
  std::vector<int64_t> Excess(Keys keys, const int64_t* occurrences = nullptr) const;

  // Takes the keys of an update that has no excess, each standing for some occurrences or with null
  // for one. Admitted keys get their rows started. Writes the row that each key's gradient is for,
  // or -1 if that was taken at zeros, as it was for a key that waits or has waited until now.
  // Only the tables for which this `ends` the update grow older.
  //
  // A key with no occurrence was only drawn as a negative. It is not admitted, counted, refreshed
  // or spared, and its gradient has a row only if it is still held afterwards.
  void Update(Keys keys, const int64_t* occurrences, const std::vector<bool>& ends,
              const Starter& start, int64_t* rows, Team& team);

  // Gives the keys at these places of a table their initial rows and fresh state.
  void Start(int64_t table, const std::vector<int64_t>& places, const ShardArrays& arrays,
             Team& team) const;

  std::vector<KeyTable> tables;

 private:
  using Set = KeySet KeyTable::*;

  void FindPlaces(Set set, Keys keys, int64_t begin, int64_t end, int64_t* places) const;
  void FindPlaces(Set set, Keys keys, int64_t* places, Team& team) const;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CPU_KEY_INDEX_H_
