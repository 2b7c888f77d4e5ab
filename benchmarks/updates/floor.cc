// The memory traffic of an update and nothing else: with the ids already grouped, adds each id's
// gradient rows to its row in every array. Shares no code with tf_sparse.

#include <algorithm>
#include <cstdint>

namespace {

void Prefetch(const float* row, int64_t width) {
  for (int64_t i = 0; i < width; i += 16) __builtin_prefetch(row + i);
  __builtin_prefetch(row + width - 1);
}

}  // namespace

// Group i is gradient rows order[starts[i]] to order[starts[i + 1] - 1], for table row ids[i].
// Task t is groups tasks[t] to tasks[t + 1] - 1. WIDTH is defined on the command line.
extern "C" void AddToRows(float* const* arrays, int array_count, const float* gradient,
                          const int32_t* order, const int32_t* starts, const int32_t* ids,
                          const int32_t* tasks, int task_count, int ahead) {
  constexpr int64_t kWidth = WIDTH;
#pragma omp parallel for schedule(dynamic) if (task_count > 1)
  for (int task = 0; task < task_count; ++task) {
    const int32_t last_group = tasks[task + 1] - 1, last_entry = starts[last_group + 1] - 1;
    for (int32_t group = tasks[task]; group <= last_group; ++group) {
      const int64_t later_row = ids[std::min(group + ahead, last_group)];
      for (int a = 0; a < array_count; ++a) Prefetch(arrays[a] + later_row * kWidth, kWidth);
      float sum[kWidth] = {};
      for (int32_t entry = starts[group]; entry < starts[group + 1]; ++entry) {
        Prefetch(gradient + order[std::min(entry + ahead, last_entry)] * kWidth, kWidth);
        const float* row = gradient + order[entry] * kWidth;
        for (int64_t i = 0; i < kWidth; ++i) sum[i] += row[i];
      }
      for (int a = 0; a < array_count; ++a) {
        float* row = arrays[a] + ids[group] * kWidth;
        for (int64_t i = 0; i < kWidth; ++i) row[i] += sum[i];
      }
    }
  }
}

// Copies each id's row of the table, as a lookup must.
extern "C" void CopyRows(const float* table, const int64_t* ids, int64_t count, float* rows,
                         int ahead) {
  constexpr int64_t kWidth = WIDTH;
#pragma omp parallel for schedule(dynamic, 2048)
  for (int64_t i = 0; i < count; ++i) {
    Prefetch(table + ids[std::min(i + ahead, count - 1)] * kWidth, kWidth);
    std::copy_n(table + ids[i] * kWidth, kWidth, rows + i * kWidth);
  }
}
