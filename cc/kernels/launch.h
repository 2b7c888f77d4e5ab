// Hands TensorFlow's threads to the CPU core, and the core's buffers to TensorFlow.
#ifndef TF_SPARSE_CC_KERNELS_LAUNCH_H_
#define TF_SPARSE_CC_KERNELS_LAUNCH_H_

#include <algorithm>
#include <string>
#include <utility>

#include "cc/cpu/buffers.h"
#include "cc/cpu/team.h"
#include "cc/kernels/tensors.h"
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

// Allocates a tensor of the size of a batch, in a buffer that is kept: see cpu/buffers.h.
inline absl::Status AllocateKept(tensorflow::DataType dtype, const tensorflow::TensorShape& shape,
                                 tensorflow::Tensor* tensor) {
  struct KeepingAllocator : tensorflow::Allocator {
    static_assert(kAllocatorAlignment <= kBufferAlignment);
    std::string Name() override { return "tf_sparse"; }
    void* AllocateRaw(size_t, size_t bytes) override { return TakeBuffer(bytes); }
    void DeallocateRaw(void* buffer) override { ReturnBuffer(buffer); }
  };
  static auto* const allocator = new KeepingAllocator;
  *tensor = tensorflow::Tensor(allocator, dtype, shape);
  if (tensor->IsInitialized()) return absl::OkStatus();
  return absl::ResourceExhaustedError("No memory for a tensor of shape " + shape.DebugString());
}

inline absl::Status AllocateKeptOutput(tensorflow::OpKernelContext* context, int index,
                                       const tensorflow::TensorShape& shape) {
  tensorflow::Tensor output;
  TF_RETURN_IF_ERROR(AllocateKept(context->expected_output_dtype(index), shape, &output));
  context->set_output(index, output);
  return absl::OkStatus();
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_LAUNCH_H_
