// Gathers rows and sums them by bag, in the order of the ids: a group for each bag.

#include "cc/gpu/gpu.h"
#include "cc/gpu/primitives.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {
namespace {

struct CheckBags {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t i = group.index, row = rows[i];
    const int64_t bag = bags ? bags[i] : i, before = bags && i > 0 ? bags[i - 1] : 0;
    if (row < 0 || row >= table_rows || bag < before || bag >= bag_count) {
      AtomicMin(&report->bad_index, i);
    }
  }

  Indices rows;
  const int32_t* bags;
  int64_t table_rows, bag_count;
  Report* report;
};

// The first position whose bag is this one or a later one.
struct FindStarts {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if ((bags ? bags[middle] : middle) < group.index) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    starts[group.index] = low;
  }

  const int32_t* bags;
  int64_t count;
  int32_t* starts;
};

template <int V>
struct SumBags {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    if (Refused(report)) return;
    const int64_t begin = starts[group.index], end = starts[group.index + 1];
    group.EachLane([&](int lane) {
      ForColumns<V>(group, lane, width, [&](int64_t column) {
        const Floats<V> sum =
            end - begin <= kBagBlock ? SumBlock(begin, end, column) : SumLong(begin, end, column);
        sum.Store(sums.Row(group.index), column);
      });
    });
  }

  TF_SPARSE_DEVICE Floats<V> SumBlock(int64_t begin, int64_t end, int64_t column) const {
    Floats<V> sum = {};
    for (int64_t i = begin; i < end; ++i) {
      AddScaled(sum, LoadStored<V>(table.Row(rows[i]), column, storage), scales ? scales[i] : 1);
    }
    return sum;
  }

  TF_SPARSE_DEVICE Floats<V> SumLong(int64_t begin, int64_t end, int64_t column) const {
    double total[V] = {};
    Floats<V> sum;
    for (int64_t at = begin; at < end; at += kBagBlock) {
      sum = SumBlock(at, at + kBagBlock < end ? at + kBagBlock : end, column);
      for (int k = 0; k < V; ++k) total[k] += sum.at[k];
    }
    for (int k = 0; k < V; ++k) sum.at[k] = total[k];
    return sum;
  }

  DeviceRows table, sums;
  int64_t width;
  Storage storage;
  Indices rows;
  const int32_t* starts;
  const float* scales;
  const Report* report;
};

}  // namespace

Report* Pool(Queue& queue, const Matrices& table, Indices rows, const int32_t* bags,
             const float* scales, int64_t count, const Matrices& sums) {
  Report* const report = NewReport(queue);
  const int64_t bag_count = sums.rows();
  Launch(queue, {count}, CheckBags{rows, bags, table.rows(), bag_count, report});
  int32_t* const starts = queue.Allocate<int32_t>(bag_count + 1);
  Launch(queue, {bag_count + 1}, FindStarts{bags, count, starts});
  const DeviceRows from(queue, table), to(queue, sums);
  LaunchOnRows(queue, bag_count, table.width, InFours(table) && InFours(sums), [&](auto v) {
    return SumBags<decltype(v)::value>{from, to,     table.width, table.storage,
                                       rows, starts, scales,      report};
  });
  return report;
}

}  // namespace tf_sparse::gpu
