// What the index of a dynamic table asks a GPU to do with its rows. Pointers are to its memory.
#ifndef TF_SPARSE_CC_CORE_KEY_ROWS_H_
#define TF_SPARSE_CC_CORE_KEY_ROWS_H_

#include <cstdint>

#include "cc/core/initializer.h"
#include "cc/core/storage.h"

namespace tf_sparse {

// Each byte of a mark. They make a modest number in every dtype, so a mark survives a cast.
inline constexpr uint8_t kMarkByte = 0x3C;

// Copies rows out, as KeyIndex::Read in cpu/key_index.h does.
struct RowRead {
  // In place of a row's number. A new row is marked, and is left for a RowStart to write.
  static constexpr int32_t kZeros = -1, kNew = -2;

  const void* array;
  int64_t width;
  Storage storage;
  const int32_t* rows;
  int64_t count;
  bool marks;
  void* found;
};

struct NewRow {
  uint64_t hash;
  int32_t row, table;
};

// An array of optimizer state, whose fresh row is one 32-bit word many times.
struct FreshState {
  uint32_t* array;
  int64_t row_words;
  uint32_t word;
};

// Gives distinct rows their initial values and fresh state.
struct RowStart {
  void* array;
  int64_t width, pitch;  // the elements to write in a row, and those from one row to the next
  Storage storage;
  const NewRow* rows;
  int64_t count;
  const Initializer* initializers;  // by table
  const float* knots;               // needed only by a normal distribution
  const FreshState* states;
  int state_count;
};

// Starts the state afresh in `count` rows from the `first`.
struct StateRefresh {
  FreshState state;
  int64_t first, count;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_CORE_KEY_ROWS_H_
