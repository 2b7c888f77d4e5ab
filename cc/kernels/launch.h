// Hands TensorFlow's threads and tensors to the CPU core.
#ifndef TF_SPARSE_CC_KERNELS_LAUNCH_H_
#define TF_SPARSE_CC_KERNELS_LAUNCH_H_

#include <algorithm>
#include <limits>
#include <string>
#include <utility>

#include "cc/cpu/sort_ids.h"
#include "cc/cpu/team.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"
#include "tensorflow/core/util/work_sharder.h"

namespace tf_sparse {

// The calling thread and TensorFlow's intra-op pool.
class IntraOpTeam : public Team {
 public:
  explicit IntraOpTeam(tensorflow::OpKernelContext* context)
      : IntraOpTeam(*context->device()->tensorflow_cpu_worker_threads()) {}

 private:
  explicit IntraOpTeam(const tensorflow::DeviceBase::CpuWorkerThreads& threads)
      : Team(std::min(threads.num_threads, tensorflow::GetPerThreadMaxParallelism()),
             [pool = threads.workers](auto helper) { pool->Schedule(std::move(helper)); }) {}

  // The pool's threads flush denormals. The caller must too, or bits would depend on who ran what.
  tensorflow::port::ScopedFlushDenormal flush_;
};

// The floats in one row: the product of all dimensions but the first.
inline int64_t RowWidth(const tensorflow::Tensor& tensor) {
  // With no rows the product could overflow, and nothing needs it.
  return tensor.NumElements() == 0 ? 0 : tensor.NumElements() / tensor.dim_size(0);
}

// Sorts a vector of ids, or refuses one outside [0, rows). Negative `rows` means no upper limit.
inline absl::Status SortIds(const std::string& table, const tensorflow::Tensor& ids, int64_t rows,
                            Team& team, SortedIds* sorted) {
  const int64_t max_id = rows < 0 ? std::numeric_limits<int64_t>::max() : rows - 1;
  const auto sort = [&](const auto* data) {
    const int64_t bad = sorted->Sort(data, ids.NumElements(), max_id, team);
    if (bad < 0) return absl::OkStatus();
    return Refuse(table, "id ", data[bad], " (at position ", bad, ") is ",
                  rows < 0 ? "negative" : absl::StrCat("outside [0, ", rows, ")"),
                  ". Map the ids into range, or make the table larger.");
  };
  return ids.dtype() == tensorflow::DT_INT32 ? sort(ids.unaligned_flat<int32_t>().data())
                                             : sort(ids.unaligned_flat<int64_t>().data());
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_LAUNCH_H_
