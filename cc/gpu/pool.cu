// Gathers rows and sums them by bag, in the order of the ids: a group for each bag.
//
// The pass that checks the ids also notes each bag's bounds, from the ids at its two ends. Where
// there are no more ids than bags, as in an unpooled lookup with or without padding, it notes the
// row itself of a bag that has one id, and a lighter kernel copies that row.

#include "cc/gpu/gpu.h"
#include "cc/gpu/primitives.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {
namespace {

// What the report's fill leaves in the bounds of a bag without ids.
constexpr int32_t kEmpty = -1;

// Where rows are noted, `begins` holds a row, kEmpty, or this of a longer bag's first position:
// bags {0, 2, 2} with rows {7, 8, 9} give {7, kEmpty, -3}. It is its own inverse.
TF_SPARSE_DEVICE int32_t Marked(int32_t begin) { return kEmpty - 1 - begin; }

struct CheckBags {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t i = group.index, row = rows[i];
    const int64_t bag = BagOf(i), before = i > 0 ? BagOf(i - 1) : -1;
    if (row < 0 || row >= table_rows || bag < 0 || bag < before || bag >= bag_count) {
      return AtomicMin(&report->bad_index, i);
    }
    const bool is_first = bag != before, is_last = i + 1 == count || BagOf(i + 1) != bag;
    if (notes_rows && is_first && is_last) {
      begins[bag] = row;
    } else {
      if (is_first) begins[bag] = notes_rows ? Marked(i) : i;
      if (is_last) ends[bag] = i + 1;
    }
  }

  TF_SPARSE_DEVICE int64_t BagOf(int64_t i) const { return bags ? bags[i] : i; }

  Indices rows;
  const int32_t* bags;
  int64_t count, table_rows, bag_count;
  bool notes_rows;
  int32_t *begins, *ends;
  Report* report;
};

// What both kernels read and write.
struct Bags {
  template <int V>
  TF_SPARSE_DEVICE Floats<V> SumBlock(int32_t begin, int32_t end, int64_t column) const {
    Floats<V> sum = {};
    for (int32_t i = begin; i < end; ++i) {
      AddScaled(sum, LoadStored<V>(table.Row(rows[i]), column, storage), scales ? scales[i] : 1);
    }
    return sum;
  }

  template <int V>
  TF_SPARSE_DEVICE Floats<V> SumLong(int32_t begin, int32_t end, int64_t column) const {
    double total[V] = {};
    Floats<V> sum;
    while (begin < end) {
      const int32_t next = end - begin > kBagBlock ? begin + kBagBlock : end;
      sum = SumBlock<V>(begin, next, column);
      for (int k = 0; k < V; ++k) total[k] += sum.at[k];
      begin = next;
    }
    for (int k = 0; k < V; ++k) sum.at[k] = total[k];
    return sum;
  }

  // Sets the group's row of the sums to pack(column).
  template <int V, class PackAt>
  TF_SPARSE_DEVICE void Write(const Group& group, const PackAt& pack) const {
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, width,
                    [&](int64_t column) { pack(column).Store(sums.Row(group.index), column); });
    });
  }

  // A bag of more than one block goes in packs of kLongV. Their size does not change the result.
  template <int V, int kLongV>
  TF_SPARSE_DEVICE void Sum(const Group& group, int32_t begin, int32_t end) const {
    if (end - begin <= kBagBlock) {
      Write<V>(group, [&](int64_t column) { return SumBlock<V>(begin, end, column); });
    } else {
      Write<kLongV>(group, [&](int64_t column) { return SumLong<kLongV>(begin, end, column); });
    }
  }

  DeviceRows table, sums;
  int64_t width;
  Storage storage;
  Indices rows;
  const int32_t *begins, *ends;
  const float* scales;
  const Report* report;
};

template <int V>
struct SumBags : Bags {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    if (!Refused(report)) Sum<V, V>(group, begins[group.index], ends[group.index]);
  }
};

template <int V>
struct GatherRows : Bags {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    if (Refused(report)) return;
    const int32_t row = begins[group.index];
    // A long bag is rare here. In half packs its doubles take fewer registers from every thread.
    if (row < kEmpty) return Sum<V, (V + 1) / 2>(group, Marked(row), ends[group.index]);
    Write<V>(group, [&](int64_t column) {
      Floats<V> sum = {};  // added to, so that -0 reads as the 0 that any sum gives
      if (row != kEmpty) AddScaled(sum, LoadStored<V>(table.Row(row), column, storage), 1);
      return sum;
    });
  }
};

}  // namespace

Report* Pool(Queue& queue, const Matrices& table, Indices rows, const int32_t* bags,
             const float* scales, int64_t count, const Matrices& sums) {
  const int64_t bag_count = sums.rows();
  const bool notes_rows = count <= bag_count && !scales && table.rows() <= INT32_MAX;
  // GatherRows reads only the ends that CheckBags has written, so there they need no fill.
  Report* const report = NewReport(queue, notes_rows ? bag_count : 2 * bag_count);
  if (!queue.ok()) return report;
  int32_t* const begins = reinterpret_cast<int32_t*>(report + 1);
  int32_t* const ends = notes_rows ? queue.Allocate<int32_t>(bag_count) : begins + bag_count;
  Launch(queue, {count},
         CheckBags{rows, bags, count, table.rows(), bag_count, notes_rows, begins, ends, report});
  const Bags all{{queue, table}, {queue, sums}, table.width, table.storage, rows,
                 begins,         ends,          scales,      report};
  const bool in_fours = InFours(table) && InFours(sums);
  if (notes_rows) {
    LaunchOnRows(queue, bag_count, table.width, in_fours,
                 [&](auto v) { return GatherRows<decltype(v)::value>{all}; });
  } else {
    LaunchOnRows(queue, bag_count, table.width, in_fours,
                 [&](auto v) { return SumBags<decltype(v)::value>{all}; });
  }
  return report;
}

}  // namespace tf_sparse::gpu
