// Multiplies rows by their queries where they lie: a group for each product.

#include "cc/gpu/gpu.h"
#include "cc/gpu/primitives.h"
#include "cc/gpu/rows.h"

namespace tf_sparse::gpu {
namespace {

struct CheckPairs {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    const int64_t i = group.index, row = rows[i];
    if (row < 0 || row >= table_rows || picks[i] < 0 || picks[i] >= query_count) {
      AtomicMin(&report->bad_index, i);
    }
  }

  Indices rows;
  const int32_t* picks;
  int64_t table_rows, query_count;
  Report* report;
};

template <int V>
struct Multiply {
  TF_SPARSE_DEVICE void operator()(const Group& group) const {
    if (Refused(report)) return;
    const char* const row = table.Row(rows[group.index]);
    const float* const query = queries + picks[group.index] * width;
    const float score = group.Sum([&](int lane) {
      float sum = 0;
      ForColumns<V>(group, lane, width, [&](int64_t column) {
        const Floats<V> left = LoadStored<V>(row, column, storage);
        const Floats<V> right = Floats<V>::Load(query, column);
        for (int k = 0; k < V; ++k) sum += left.at[k] * right.at[k];
      });
      return sum;
    });
    group.EachLane([&](int lane) {
      if (lane == 0) scores[group.index] = score;
    });
  }

  DeviceRows table;
  int64_t width;
  Storage storage;
  Indices rows;
  const float* queries;
  const int32_t* picks;
  float* scores;
  const Report* report;
};

}  // namespace

Report* Score(Queue& queue, const Matrices& table, Indices rows, Matrix queries,
              const int32_t* picks, int64_t count, float* scores) {
  Report* const report = NewReport(queue);
  Launch(queue, {count}, CheckPairs{rows, picks, table.rows(), queries.rows, report});
  const DeviceRows from(queue, table);
  const auto* const floats = static_cast<const float*>(queries.data);
  const bool in_fours = InFours(table) && InFours({{queries}, table.width});
  LaunchOnRows(queue, count, table.width, in_fours, [&](auto v) {
    return Multiply<decltype(v)::value>{from,   table.width, table.storage, rows,
                                        floats, picks,       scores,        report};
  });
  return report;
}

}  // namespace tf_sparse::gpu
