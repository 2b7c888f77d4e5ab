// The GPU core behind a C interface, for core.py. Work goes on the default stream, as PyTorch's.

#include <string>

#include "cc/core/rule_info.h"
#include "cc/gpu/gpu.h"
#include "cc/gpu/keys.h"

using namespace tf_sparse;

// core.py has the same structs.
struct Workspace {
  char* scratch;
  int64_t scratch_bytes;
  gpu::Report* report;  // in pinned host memory
};

struct Table {
  float* arrays[1 + kMaxSlots];  // the weights, and then the state
  int64_t rows, width;

  Matrices Weights() const { return {{{arrays[0], rows}}, width}; }
};

namespace {

// Enqueues `work`. It returns a report or null, which is copied to the host as an op would copy it.
template <class Work>
const char* Enqueue(const Workspace* space, const Work& work) {
  gpu::Queue queue(0, nullptr, [space, used = int64_t{0}](size_t bytes) mutable {
    char* const start = space->scratch + used;
    used += (bytes + 255) / 256 * 256;
    return used <= space->scratch_bytes ? start : nullptr;
  });
  queue.Activate();
  if (const gpu::Report* report = work(queue)) queue.Copy(space->report, report, sizeof(*report));
  static std::string error;
  error = queue.error();
  return queue.ok() ? nullptr : error.c_str();
}

}  // namespace

#pragma GCC visibility push(default)

// Each function returns null, or what went wrong.
extern "C" {

const char* core_copy(const Workspace* space, void* to, const void* from, int64_t bytes) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    queue.Copy(to, from, bytes);
    return nullptr;
  });
}

// Without ids, the gradient is dense.
const char* core_update(const Workspace* space, const Table* table, const char* name, double rate,
                        const double* hyperparameters, const int64_t* ids, int64_t count,
                        const float* values) {
  return Enqueue(space, [&](gpu::Queue& queue) -> const gpu::Report* {
    const RuleInfo info = *FindRule(name);
    const AnyRule rule = info.make(rate, hyperparameters);
    TableView view{table->rows, table->width, table->arrays[0]};
    for (int s = 0; s < info.slots; ++s) view.slots[s] = table->arrays[1 + s];
    if (ids == nullptr) {
      gpu::ApplyDense(queue, rule, {}, view, values);
      return nullptr;
    }
    const gpu::Gradient gradient{{{{values, count}}, table->width}};
    const gpu::SortedIds sorted = gpu::Sort(queue, ids, count, table->rows - 1, gradient);
    gpu::ApplyRows(queue, rule, {}, view, sorted, gradient, Duplicates::kSum);
    return sorted.report;
  });
}

// Without bags, each id has a row of `sums` to itself.
const char* core_look_up(const Workspace* space, const Table* table, const int64_t* ids,
                         int64_t count, const int32_t* bags, float* sums, int64_t sum_count) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    return gpu::Pool(queue, table->Weights(), ids, bags, nullptr, count,
                     {{{sums, sum_count}}, table->width});
  });
}

const char* core_score(const Workspace* space, const Table* table, const int64_t* ids,
                       int64_t count, const float* queries, int64_t query_count,
                       const int32_t* picks, float* scores) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    return gpu::Score(queue, table->Weights(), ids, {queries, query_count}, picks, count, scores);
  });
}

const char* core_write(const Workspace* space, const Table* table, const int64_t* ids,
                       int64_t count, const float* values) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    gpu::WriteRows(queue, {table->arrays[0], table->rows, table->width, sizeof(float), ids, count,
                           values, false});
    return nullptr;
  });
}

// The outputs have room for `count` entries.
const char* core_merge(const Workspace* space, const Table* table, const int64_t* ids,
                       int64_t count, const float* values, int64_t* distinct, int64_t* counts,
                       float* sums) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    const gpu::Gradient gradient{{{{values, count}}, table->width}};
    gpu::SortedIds sorted = gpu::Sort(queue, ids, count, table->rows - 1, gradient);
    gpu::CountDistinct(queue, &sorted);
    gpu::WriteMerged(queue, sorted, gradient, distinct, counts, sums);
    return sorted.report;
  });
}

const char* core_unique(const Workspace* space, const Table* table, const int64_t* ids,
                        int64_t count, int64_t* distinct, int32_t* places) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    gpu::SortedIds sorted = gpu::Sort(queue, ids, count, table->rows - 1, {});
    gpu::CountDistinct(queue, &sorted);
    gpu::WritePlaces(queue, sorted, distinct, places);
    return sorted.report;
  });
}

// A dynamic table's lookup, once the host has found the keys' rows.
const char* core_read_keys(const Workspace* space, const Table* table, const int32_t* rows,
                           int64_t count, float* found) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    gpu::Enqueue(queue, RowRead{table->arrays[0], table->width, Storage::kFloat32, rows, count,
                                false, found});
    return nullptr;
  });
}

const char* core_start_keys(const Workspace* space, const Table* table, const NewRow* rows,
                            int64_t count, const Initializer* initializer, const FreshState* states,
                            int64_t state_count) {
  return Enqueue(space, [&](gpu::Queue& queue) {
    gpu::Enqueue(queue,
                 RowStart{table->arrays[0], table->width, table->width, Storage::kFloat32, rows,
                          count, initializer, nullptr, states, static_cast<int>(state_count)});
    return nullptr;
  });
}
}

static_assert(sizeof(NewRow) == 16 && sizeof(Initializer) == 12 && sizeof(FreshState) == 24,
              "core.py lays these out");

#pragma GCC visibility pop
