// Reads and starts the rows of dynamic tables, so that no row need come from the host.

#include "cc/gpu/keys.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {
namespace {

template <class Word, int V>
struct ReadRow {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t row = read.rows[group.index];
    Word* const to = static_cast<Word*>(read.found) + group.index * (read.width + read.marks);
    group.EachLane([&](int lane) {
      if (read.marks && lane == 0) {
        to[read.width] = row == RowRead::kZeros ? 0 : static_cast<Word>(kMarkByte * 0x01010101u);
      }
      if (row == RowRead::kNew) return;
      ForColumns<V>(group, lane, read.width, [&](int64_t column) {
        Pack<Word, V> pack{};
        if (row >= 0) pack = Pack<Word, V>::Load(read.array, row * read.width + column);
        pack.Store(to, column);
      });
    });
  }

  RowRead read;
};

template <class Word>
void ReadWords(Queue& queue, const RowRead& read) {
  constexpr int kInSixteenBytes = 16 / sizeof(Word);
  const auto address = [](const void* data) { return reinterpret_cast<uintptr_t>(data); };
  if (!read.marks && read.width % kInSixteenBytes == 0 &&
      (address(read.array) | address(read.found)) % 16 == 0) {
    Launch(queue, Grid::ForRows(read.count, read.width / kInSixteenBytes),
           ReadRow<Word, kInSixteenBytes>{read});
  } else {
    Launch(queue, Grid::ForRows(read.count, read.width), ReadRow<Word, 1>{read});
  }
}

TF_SPARSE_DEVICE void Refresh(const Group& group, int lane, const FreshState& state, int64_t row) {
  ForColumns<1>(group, lane, state.row_words,
                [&](int64_t column) { state.array[row * state.row_words + column] = state.word; });
}

struct StartRow {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const NewRow row = start.rows[group.index];
    const Initializer initializer = start.initializers[row.table];
    group.EachLane([&](int lane) {
      ForColumns<1>(group, lane, start.width, [&](int64_t column) {
        float value = initializer.first;
        if (!initializer.is_constant()) value = initializer.Uniform(row.hash, column);
        if (initializer.is_normal()) value = initializer.ToNormal(value, start.knots);
        Store(row.row * start.pitch + column, value);
      });
      for (int i = 0; i < start.state_count; ++i) Refresh(group, lane, start.states[i], row.row);
    });
  }

  TF_SPARSE_DEVICE void Store(int64_t element, float value) const {
    if (start.storage == Storage::kFloat32) {
      static_cast<float*>(start.array)[element] = value;
    } else {
      static_cast<uint16_t*>(start.array)[element] = start.storage == Storage::kFloat16
                                                         ? Float16::Narrow(value, kHalfway)
                                                         : Bfloat16::Narrow(value, kHalfway);
    }
  }

  RowStart start;
};

struct RefreshRow {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    group.EachLane(
        [&](int lane) { Refresh(group, lane, refresh.state, refresh.first + group.index); });
  }

  StateRefresh refresh;
};

}  // namespace

void Enqueue(Queue& queue, const RowRead& read) {
  if (read.storage == Storage::kFloat32) return ReadWords<uint32_t>(queue, read);
  ReadWords<uint16_t>(queue, read);
}

void Enqueue(Queue& queue, const RowStart& start) {
  Launch(queue, Grid::ForRows(start.count, start.width), StartRow{start});
}

void Enqueue(Queue& queue, const StateRefresh& refresh) {
  Launch(queue, Grid::ForRows(refresh.count, refresh.state.row_words), RefreshRow{refresh});
}

}  // namespace tf_sparse::gpu
