// Overwrites some rows of an array, whatever its elements are.

#include "cc/gpu/gpu.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {
namespace {

template <class Word, int V>
struct CopyRow {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t row = ids[group.index];
    if (row < 0 || row >= rows) return;
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, width, [&](int64_t column) {
        Pack<Word, V> pack;
        if (repeats) {
          for (int k = 0; k < V; ++k) pack.at[k] = *values;
        } else {
          pack = Pack<Word, V>::Load(values + group.index * width, column);
        }
        pack.Store(array + row * width, column);
      });
    });
  }

  Word* array;
  int64_t rows, width;
  const int64_t* ids;
  const Word* values;
  bool repeats;
};

template <class Word>
void WriteWords(Queue& queue, const RowWrite& write) {
  constexpr int kInSixteenBytes = 16 / sizeof(Word);
  const auto launch = [&](auto v) {
    Launch(queue, Grid::ForRows(write.count, write.width / v),
           CopyRow<Word, decltype(v)::value>{
               static_cast<Word*>(write.array), write.rows, write.width, write.ids,
               static_cast<const Word*>(write.values), write.repeats});
  };
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  if (write.width % kInSixteenBytes == 0 &&
      (address(write.array) | address(write.values)) % 16 == 0) {
    launch(std::integral_constant<int, kInSixteenBytes>{});
  } else {
    launch(std::integral_constant<int, 1>{});
  }
}

}  // namespace

void WriteRows(Queue& queue, const RowWrite& write) {
  if (write.element_bytes == 2) WriteWords<uint16_t>(queue, write);
  if (write.element_bytes == 4) WriteWords<uint32_t>(queue, write);
  if (write.element_bytes == 8) WriteWords<uint64_t>(queue, write);
}

}  // namespace tf_sparse::gpu
