// How kernels find, load and store rows.
#ifndef TF_SPARSE_CC_GPU_ROWS_H_
#define TF_SPARSE_CC_GPU_ROWS_H_

#include <cstdint>
#include <type_traits>
#include <vector>

#include "cc/core/matrices.h"
#include "cc/core/storage.h"
#include "cc/gpu/grid.h"

namespace tf_sparse::gpu {

// V neighbouring elements, moved as one: 16 bytes for four floats.
template <class T, int V>
struct alignas(V * sizeof(T)) Pack {
  TF_SPARSE_DEVICE static Pack Load(const void* row, int64_t column) {
    return *reinterpret_cast<const Pack*>(static_cast<const T*>(row) + column);
  }
  TF_SPARSE_DEVICE void Store(void* row, int64_t column) const {
    *reinterpret_cast<Pack*>(static_cast<T*>(row) + column) = *this;
  }

  T at[V];
};

template <int V>
using Floats = Pack<float, V>;

template <int V>
TF_SPARSE_DEVICE Floats<V> LoadStored(const void* row, int64_t column, Storage storage) {
  if (storage == Storage::kFloat32) return Floats<V>::Load(row, column);
  const auto halves = Pack<uint16_t, V>::Load(row, column);
  Floats<V> floats;
  for (int k = 0; k < V; ++k) {
    const uint32_t bits = halves.at[k];
    floats.at[k] =
        storage == Storage::kFloat16 ? Float16::Widen<float>(bits) : Bfloat16::Widen<float>(bits);
  }
  return floats;
}

template <int V>
TF_SPARSE_DEVICE void AddScaled(Floats<V>& sum, const Floats<V>& term, float scale) {
  for (int k = 0; k < V; ++k) sum.at[k] += term.at[k] * scale;
}

// Calls body(column) for each of this lane's packs in a row.
template <int V, class Body>
TF_SPARSE_DEVICE void ForColumns(const Group& group, int lane, int64_t width, const Body& body) {
  for (int64_t column = lane * V; column < width; column += group.lanes * V) body(column);
}

// Whether every row can be moved in packs of four.
inline bool InFours(const Matrices& matrices) {
  const uintptr_t bytes = 4 * ElementBytes(matrices.storage);
  return matrices.width % 4 == 0 &&
         std::all_of(matrices.parts.begin(), matrices.parts.end(), [&](const Matrix& part) {
           return reinterpret_cast<uintptr_t>(part.data) % bytes == 0;
         });
}

// Launches make(V), a kernel on rows of `width`, with V = 4 if that is allowed and otherwise 1.
template <class Make>
void LaunchOnRows(Queue& queue, int64_t rows, int64_t width, bool in_fours, const Make& make) {
  if (in_fours) {
    Launch(queue, Grid::ForRows(rows, width / 4), make(std::integral_constant<int, 4>{}));
  } else {
    Launch(queue, Grid::ForRows(rows, width), make(std::integral_constant<int, 1>{}));
  }
}

struct Part {
  char* data;
  int64_t first_row;
};

// The parts travel as a kernel's arguments. A copy from pageable memory may wait for the stream,
// and the caller holds variables' locks.
struct StoreParts {
  static constexpr int kMost = 32;

  TF_SPARSE_DEVICE void operator()(const Group&) const {
    for (int i = 0; i < kMost; ++i) {
      if (i < count) to[i] = parts[i];
    }
  }

  Part* to;
  Part parts[kMost];
  int count;
};

// Matrices, as a kernel sees them.
class DeviceRows {
 public:
  DeviceRows(Queue& queue, const Matrices& matrices)
      : row_bytes_(matrices.width * ElementBytes(matrices.storage)) {
    std::vector<Part> parts;
    int64_t first_row = 0;
    for (const Matrix& matrix : matrices.parts) {
      if (matrix.rows > 0)
        parts.push_back({static_cast<char*>(const_cast<void*>(matrix.data)), first_row});
      first_row += matrix.rows;
    }
    count_ = parts.size();
    if (count_ > 0) only_ = parts[0].data;
    if (count_ <= 1) return;
    parts_ = queue.Allocate<Part>(count_);
    for (int first = 0; queue.ok() && first < count_; first += StoreParts::kMost) {
      StoreParts kernel{parts_ + first, {}, std::min(count_ - first, int{StoreParts::kMost})};
      std::copy_n(&parts[first], kernel.count, kernel.parts);
      Launch(queue, {1}, kernel);
    }
  }

  TF_SPARSE_DEVICE char* Row(int64_t row) const {
    if (count_ <= 1) return only_ + row * row_bytes_;
    int low = 0;
    for (int high = count_; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (parts_[middle].first_row <= row) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return parts_[low].data + (row - parts_[low].first_row) * row_bytes_;
  }

 private:
  int64_t row_bytes_;
  int count_;
  char* only_ = nullptr;
  Part* parts_ = nullptr;
};

TF_SPARSE_DEVICE bool Refused(const Report* report) {
  return (report->bad_position & report->bad_index) != Report::kNone;
}

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_ROWS_H_
