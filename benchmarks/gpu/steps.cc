// The GPU core's update behind a C interface, for timing.py.

#include <cstdio>

#include "cc/core/rule_info.h"
#include "cc/gpu/gpu.h"

using namespace tf_sparse;

// Enqueues one update, and the copy of its report that the op makes too. `arrays` are the table and
// its state, and `report` is pinned host memory. Returns 0 if all went well.
extern "C" __attribute__((visibility("default"))) int step(
    const char* rule, double learning_rate, const double* hyperparameters, float** arrays,
    int64_t rows, int64_t width, const int64_t* ids, int64_t count, const float* values,
    char* scratch, int64_t scratch_bytes, void* report, void* stream) {
  gpu::Queue queue(0, stream, [&, used = int64_t{0}](size_t bytes) mutable {
    char* const start = scratch + used;
    used += (bytes + 255) / 256 * 256;
    return used <= scratch_bytes ? start : nullptr;
  });
  queue.Activate();
  const RuleInfo info = *FindRule(rule);
  TableView table{rows, width, arrays[0]};
  for (int s = 0; s < info.slots; ++s) table.slots[s] = arrays[1 + s];
  const gpu::Gradient gradient{{{{values, count}}, width}};
  const gpu::SortedIds sorted = gpu::Sort(queue, ids, count, rows - 1, gradient);
  gpu::ApplyRows(queue, info.make(learning_rate, hyperparameters), {}, table, sorted, gradient,
                 Duplicates::kSum);
  queue.Copy(report, sorted.report, sizeof(gpu::Report));
  if (!queue.ok()) std::fprintf(stderr, "%s\n", queue.error().c_str());
  return !queue.ok();
}
