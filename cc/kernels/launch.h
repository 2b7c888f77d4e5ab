// Hands TensorFlow's threads and tensors to the CPU core.
#ifndef TF_SPARSE_CC_KERNELS_LAUNCH_H_
#define TF_SPARSE_CC_KERNELS_LAUNCH_H_

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "cc/cpu/buffers.h"
#include "cc/cpu/stacked_rows.h"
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

// Slices of tensors may be unaligned, which the core allows.
template <class T>
T* Data(const tensorflow::Tensor& tensor) {
  return static_cast<T*>(tensor.data());
}

inline const float* OptionalScales(const tensorflow::Tensor& scales) {
  return scales.NumElements() == 0 ? nullptr : Data<float>(scales);
}

// Calls body(data) for a tensor of int32 or int64.
template <class Body>
auto WithIndices(const tensorflow::Tensor& tensor, const Body& body) {
  return tensor.dtype() == tensorflow::DT_INT32 ? body(Data<const int32_t>(tensor))
                                                : body(Data<const int64_t>(tensor));
}

inline auto InputShapes(tensorflow::OpKernelContext* context) {
  return [context](int i) { return Shape(context->input(i).shape()); };
}

// Inputs [first, first + count): one tensor of rows, or any number that passed CheckMatrices, whose
// rows run along the last axis.
inline StackedRows Stack(tensorflow::OpKernelContext* context, int first, int count,
                         bool along_last_axis = true) {
  const tensorflow::Tensor& head = context->input(first);
  if (!along_last_axis) return {{{head.data(), head.dim_size(0)}}, RowWidth(head)};
  const int64_t width = head.dim_size(head.dims() - 1);
  std::vector<Matrix> matrices;
  for (int i = first; i < first + count; ++i) {
    matrices.push_back({context->input(i).data(), context->input(i).NumElements() / width});
  }
  return {matrices, width};
}

// For an output of the size of a batch: see cpu/buffers.h.
inline absl::Status AllocateKept(tensorflow::DataType dtype, const Shape& known,
                                 tensorflow::Tensor* tensor) {
  struct KeepingAllocator : tensorflow::Allocator {
    static_assert(kAllocatorAlignment <= kBufferAlignment);
    std::string Name() override { return "tf_sparse"; }
    void* AllocateRaw(size_t, size_t bytes) override { return TakeBuffer(bytes); }
    void DeallocateRaw(void* buffer) override { ReturnBuffer(buffer); }
  };
  static auto* const allocator = new KeepingAllocator;
  tensorflow::TensorShape shape;
  if (known.AsTensorShape(&shape)) {
    *tensor = tensorflow::Tensor(allocator, dtype, shape);
    if (tensor->IsInitialized()) return absl::OkStatus();
  }
  return absl::ResourceExhaustedError("No memory for a tensor of shape " + known.DebugString());
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_LAUNCH_H_
