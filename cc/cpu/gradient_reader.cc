#include "cc/cpu/gradient_reader.h"

#include <algorithm>

namespace tf_sparse {
namespace {

struct ListedRows {
  const float* Row(int64_t i) const { return rows[i]; }
  const float* Later(int64_t i) const { return later[i]; }

  const float *const *rows, *const *later;
};

}  // namespace

std::vector<int64_t> Gradient::Cuts(int64_t count) const {
  std::vector<int64_t> cuts;
  if (picks == nullptr) return cuts;
  int64_t cut = 0;
  for (int64_t first_row : rows.first_rows()) {
    // A binary search. std::lower_bound may not be given picks that are out of order.
    for (int64_t step = int64_t{1} << 31; step > 0; step /= 2) {
      if (cut + step <= count && picks[cut + step - 1] < first_row) cut += step;
    }
    cuts.push_back(cut);
  }
  return cuts;
}

GradientReader::GradientReader(const Entry* entries, int64_t count, const Gradient& gradient,
                               Isa isa)
    : width_(gradient.rows.width()),
      ahead_(RowsAhead(width_)),
      scaled_(gradient.scales != nullptr),
      isa_(isa) {
  const StackedRows::View view = gradient.rows.view();
  const int32_t* const picks = gradient.picks;
  for (int64_t i = 0; i < count; ++i) {
    rows_[i] = view.Row<float>(picks ? picks[entries[i].position] : entries[i].position);
  }
  if (const float* const scales = gradient.scales) {
    for (int64_t i = 0; i < count; ++i) scales_[i] = scales[entries[i].position];
  }
  std::fill_n(rows_ + count, ahead_, rows_[count - 1]);
  for (int64_t i = 0; i < ahead_; ++i) PrefetchBytes(rows_[i], width_ * sizeof(float));
}

void GradientReader::Write(int64_t begin, int64_t end, float* sum) const {
  RunOn(isa_, [&](auto lanes) {
    const ListedRows rows{rows_, rows_ + ahead_};
    if (scaled_) {
      RowSum<ListedRows, true>{rows, scales_, width_}.Write<lanes()>(begin, end, sum);
    } else {
      RowSum<ListedRows, false>{rows, nullptr, width_}.Write<lanes()>(begin, end, sum);
    }
  });
}

}  // namespace tf_sparse
