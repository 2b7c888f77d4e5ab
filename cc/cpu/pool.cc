// Memory latency bounds this loop for rows that no cache holds, and loads bound it for the rest.

#include "cc/cpu/pool.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <type_traits>
#include <vector>

#include "cc/cpu/row_addresses.h"
#include "cc/cpu/runs.h"
#include "cc/cpu/sum_rows.h"

namespace tf_sparse {
namespace {

constexpr int64_t kValuesInCheck = 1 << 17;  // of one task

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class T>
struct TableRows {
  const T* Row(int64_t i) const { return static_cast<const T*>(rows[i]); }
  const T* Later(int64_t i) const { return static_cast<const T*>(later[i]); }

  const void *const *rows, *const *later;
};

// Whole bags, with everything checked. Positions count from the task's first.
struct Task {
  const void *const *rows, *const *later;
  const float* scales;
  const int32_t *starts, *bags;  // of each bag that is not empty; `starts` has the end too
  int64_t filled;
};

// Sums a bag of more than kBagBlock rows. Not inlining it keeps the loop over short bags small.
template <class Sum>
[[gnu::noinline]] void SumLongBag(const Sum sum, int64_t begin, int64_t end, float* out, Isa isa) {
  std::vector<double> total(sum.width);
  RunOn(isa, [&](auto lanes) {
    for (int64_t at = begin; at < end; at += kBagBlock) {
      sum.template Write<lanes()>(at, std::min(at + kBagBlock, end), out);
      for (int64_t i = 0; i < sum.width; ++i) total[i] += out[i];
    }
  });
  std::copy(total.begin(), total.end(), out);
}

template <class T, bool kScaled>
void SumBags(const Task task, const StackedRows& sums, Isa isa) {
  RunOn(isa, [&](auto lanes) {
    const RowSum<TableRows<T>, kScaled> sum{{task.rows, task.later}, task.scales, sums.width()};
    const StackedRows::View out = sums.view();
    for (int64_t i = 0; i < task.filled; ++i) {
      const int64_t begin = task.starts[i], end = task.starts[i + 1];
      float* const row = out.Row<float>(task.bags[i]);
      if (end - begin <= kBagBlock) {
        sum.template Write<lanes()>(begin, end, row);
      } else {
        SumLongBag(sum, begin, end, row, isa);
      }
    }
  });
}

// Pools bags of one row each, whose outputs follow one another from `out` on. No address is loaded
// that depends on an earlier store, and the width is looked at once.
template <class T, class Index>
void CopyRows(const StackedRows::View table, const Index* rows, int64_t count, int64_t width,
              float* out, Isa isa) {
  struct Rows {
    const T* Row(int64_t i) const { return first + rows[i] * width; }
    const T* Later(int64_t i) const { return Row(std::min(i + ahead, last)); }

    const T* first;
    const Index* rows;
    int64_t width, ahead, last;
  };
  const Rows source{table.Row<T>(0), rows, width, TableRowsAhead(width), count - 1};
  for (int64_t i = 0; i < std::min(source.ahead, count); ++i) {
    PrefetchBytes(source.Row(i), table.row_bytes);
  }
  RunOn(isa, [=](auto lanes) {
    constexpr int N = lanes();
    const RowSum<Rows, false> copy{source, nullptr, width};
    const auto in_one_tile = [&](auto k) {
      if (width != N * k) return false;
      for (int64_t i = 0; i < count; ++i) {
        copy.template WriteTile<N, decltype(k)::value>(0, i, i + 1, out + i * N * k);
      }
      return true;
    };
    if (in_one_tile(Constant<1>{}) || in_one_tile(Constant<2>{}) || in_one_tile(Constant<4>{}) ||
        in_one_tile(Constant<8>{})) {
      return;
    }
    for (int64_t i = 0; i < count; ++i) copy.template Write<N>(i, i + 1, out + i * width);
  });
}

template <class Index>
bool InRange(const Index* values, int64_t count, int64_t limit, Isa isa) {
  bool inside = true;
  RunOn(isa, [&](auto) {
    // A sign bit shows in either term for a value outside.
    int64_t signs = 0;
    for (int64_t i = 0; i < count; ++i) {
      signs |= values[i] | static_cast<int64_t>(static_cast<uint64_t>(limit - 1) - values[i]);
    }
    inside = signs >= 0;
  });
  return inside;
}

// Where a task begins.
struct Mark {
  int64_t position, bag;
};

template <class Index>
bool PoolBetween(const StackedRows& table, const Index* rows, const int32_t* bags,
                 const float* scales, Mark from, Mark to, const StackedRows& sums, Isa isa) {
  const int64_t count = to.position - from.position;
  rows += from.position;
  if (!InRange(rows, count, table.rows(), isa)) return false;

  const bool one_each = count > 0 && !scales && to.bag - from.bag == count && from.bag >= 0 &&
                        (!bags || CountsUp(bags + from.position, count, from.bag, isa));
  if (one_each && table.is_one_matrix() && sums.is_one_matrix()) {
    WithElement(table.storage(), [&](auto element) {
      CopyRows<decltype(element)>(table.view(), rows, count, table.width(),
                                  sums.view().Row<float>(from.bag), isa);
    });
    return true;
  }

  const Buffer<int32_t> numbers = MakeBuffer<int32_t>(2 * count + 1);
  int32_t *const filled_bags = numbers.get(), *const starts = filled_bags + count;
  int64_t filled = count;
  if (bags == nullptr) {
    std::iota(starts, starts + count + 1, 0);
    std::iota(filled_bags, filled_bags + count, from.bag);
  } else {
    bags += from.position;
    RunOn(isa,
          [&](auto) { filled = FindRuns([bags](int64_t i) { return bags[i]; }, count, starts); });
    for (int64_t i = 0; i < filled; ++i) filled_bags[i] = bags[starts[i]];
  }
  for (int64_t i = 0, next = from.bag; i <= filled; ++i, ++next) {
    const int64_t bag = i < filled ? filled_bags[i] : to.bag;
    if (bag < next || bag > to.bag) return false;
    for (; next < bag; ++next) std::fill_n(sums.view().Row<float>(next), sums.width(), 0.0f);
  }
  if (count == 0) return true;

  const RowAddresses addresses(table, rows, count, isa);
  const Task task{addresses.now(), addresses.later(), scales ? scales + from.position : nullptr,
                  starts,          filled_bags,       filled};
  WithElement(table.storage(), [&](auto element) {
    (scales ? SumBags<decltype(element), true> : SumBags<decltype(element), false>)(task, sums,
                                                                                    isa);
  });
  return true;
}

}  // namespace

bool CountsUp(const int32_t* values, int64_t count, int64_t first, Isa isa) {
  uint32_t differences = 0;
  RunOn(isa, [&](auto) {
    uint32_t differing_bits = 0;
    for (int64_t i = 0; i < count; ++i) {
      differing_bits |= values[i] ^ static_cast<uint32_t>(first + i);
    }
    differences = differing_bits;
  });
  return differences == 0;
}

template <class Index>
bool Pool(const StackedRows& table, const Index* rows, const int32_t* bags, const float* scales,
          int64_t count, const StackedRows& sums, Team& team) {
  if (bags == nullptr && count > sums.rows()) return false;
  if (sums.width() == 0) return true;
  const int64_t length = RowsInTask(table.width());
  std::vector<Mark> marks{{0, 0}};
  for (int64_t at = length; at < count; at += length) {
    while (bags && at < count && bags[at] == bags[at - 1]) ++at;
    if (at < count) marks.push_back({at, bags ? bags[at] : at});
  }
  marks.push_back({count, sums.rows()});
  if (!std::is_sorted(marks.begin(), marks.end(), [](Mark a, Mark b) { return a.bag < b.bag; })) {
    return false;
  }
  std::atomic<bool> valid{true};
  team.ForEach(marks.size() - 1, [&](int64_t i) {
    if (!PoolBetween(table, rows, bags, scales, marks[i], marks[i + 1], sums, team.isa())) {
      valid = false;
    }
  });
  return valid;
}

template <class Index>
bool AllBelow(const Index* values, int64_t count, int64_t limit, Team& team) {
  std::atomic<bool> valid{true};
  team.ForEach((count + kValuesInCheck - 1) / kValuesInCheck, [&](int64_t task) {
    const int64_t begin = task * kValuesInCheck, size = std::min(kValuesInCheck, count - begin);
    if (!InRange(values + begin, size, limit, team.isa())) valid = false;
  });
  return valid;
}

template bool Pool(const StackedRows&, const int32_t*, const int32_t*, const float*, int64_t,
                   const StackedRows&, Team&);
template bool Pool(const StackedRows&, const int64_t*, const int32_t*, const float*, int64_t,
                   const StackedRows&, Team&);
template bool AllBelow(const int32_t*, int64_t, int64_t, Team&);
template bool AllBelow(const int64_t*, int64_t, int64_t, Team&);

}  // namespace tf_sparse
