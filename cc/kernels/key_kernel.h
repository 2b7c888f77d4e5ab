// What the kernels on dynamic tables share: reading inputs, setting outputs and being registered.
#ifndef TF_SPARSE_CC_KERNELS_KEY_KERNEL_H_
#define TF_SPARSE_CC_KERNELS_KEY_KERNEL_H_

#include <algorithm>
#include <optional>
#include <vector>

#include "cc/cpu/keys.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/launch.h"
#include "tensorflow/core/framework/op_kernel.h"

#define TF_SPARSE_KERNEL(name, ...) REGISTER_KERNEL_BUILDER(Name(name).Device("CPU"), __VA_ARGS__)

// Registers a kernel for a variable on a GPU too. It still runs on the host, beside the index, so
// `on_host` must name each of its other inputs and outputs, unless that holds rows.
#define TF_SPARSE_INDEX_KERNEL(name, on_host, ...) \
  TF_SPARSE_KERNEL(name, __VA_ARGS__);             \
  REGISTER_KERNEL_BUILDER(Name(name).Device("GPU").HostMemory("variable").on_host, __VA_ARGS__)

namespace tf_sparse {

// Views `ids` as keys, and checks their tables' numbers unless `tables` is negative.
inline absl::Status ReadKeys(const tensorflow::Tensor& ids, int64_t tables, Keys* keys) {
  TF_RETURN_IF_ERROR(CheckIds("", ids.shape()));
  *keys = {Data<int64_t>(ids), ids.NumElements(), ids.dtype() == tensorflow::DT_INT64 ? 1 : 2};
  for (int64_t i = 0; keys->words == 2 && tables >= 0 && i < keys->count; ++i) {
    if (keys->Table(i) < 0 || keys->Table(i) >= tables) {
      return Refuse("", "id ", i, " is for table ", keys->Table(i), " of ", tables, ".");
    }
  }
  return absl::OkStatus();
}

// Refuses an input that has another shape. In `shape`, -1 stands for any size.
inline absl::Status Expect(tensorflow::OpKernelContext* context, int input, const Shape& shape) {
  const tensorflow::TensorShape& given = context->input(input).shape();
  if (shape.IsCompatibleWith(given)) return absl::OkStatus();
  return Refuse("", "input ", input, " must have shape ", shape.DebugString(), ", but has ",
                given.DebugString(), ".");
}

template <class T>
absl::Status ReadScalar(tensorflow::OpKernelContext* context, int input, T* value) {
  TF_RETURN_IF_ERROR(Expect(context, input, tensorflow::TensorShape()));
  *value = *Data<T>(context->input(input));
  return absl::OkStatus();
}

// Copies `values` to an output, which is a vector unless it is given a `shape`.
template <class T>
absl::Status SetOutput(tensorflow::OpKernelContext* context, int index,
                       const std::vector<T>& values,
                       std::optional<tensorflow::TensorShape> shape = std::nullopt) {
  const tensorflow::TensorShape vector({static_cast<int64_t>(values.size())});
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, index, shape.value_or(vector)));
  std::copy(values.begin(), values.end(), Output<T>(context, index));
  return absl::OkStatus();
}

inline bool Within(int64_t value, int64_t least, int64_t most) {
  return least <= value && value <= most;
}

// The kernel of an op whose work, kRun, needs no attribute.
template <absl::Status (*kRun)(tensorflow::OpKernelContext*)>
class PlainKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;
  absl::Status Run(tensorflow::OpKernelContext* context) const override { return kRun(context); }
};

// Reads whichever of the boolean attributes the op has.
inline absl::Status ReadFlag(tensorflow::OpKernelConstruction* context, bool* flag) {
  for (const char* name : {"counts", "marks", "only_check", "only_held", "waiting"}) {
    if (context->HasAttr(name)) return context->GetAttr(name, flag);
  }
  return absl::OkStatus();
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_KEY_KERNEL_H_
