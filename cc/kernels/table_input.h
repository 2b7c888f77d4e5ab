// The rows that a pooling or scoring op reads, on any device.
#ifndef TF_SPARSE_CC_KERNELS_TABLE_INPUT_H_
#define TF_SPARSE_CC_KERNELS_TABLE_INPUT_H_

#include <list>
#include <optional>
#include <set>
#include <vector>

#include "cc/kernels/tensors.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_sparse {

// An op's first inputs, which are all variables or all matrices, as one table. It holds a reader's
// lock on the variables for as long as it lives.
class TableInput : public Matrices {
 public:
  absl::Status Read(tensorflow::OpKernelContext* context, int count) {
    if (context->input_dtype(0) == tensorflow::DT_RESOURCE) return ReadVariables(context, count);
    Shape row;
    TF_RETURN_IF_ERROR(CheckMatrices("", 0, count, InputShapes(context), &row));
    Matrices::operator=(InputMatrices(context, 0, count));
    return absl::OkStatus();
  }

  // Whether it is as large as a table may be, and not just as a batch.
  bool is_stored() const { return !variables_.empty(); }

 private:
  absl::Status ReadVariables(tensorflow::OpKernelContext* context, int count) {
    std::set<decltype(variables_[0]->mu())> mutexes;  // in TensorFlow's order, and each once
    for (int i = 0; i < count; ++i) {
      if (context->input(i).NumElements() != 1) {
        return Refuse("", "input ", i, " is not one variable.");
      }
      const auto& handle = context->input(i).flat<tensorflow::ResourceHandle>()(0);
      TF_RETURN_IF_ERROR(tensorflow::LookupResource(context, handle, &variables_.emplace_back()));
      mutexes.insert(variables_.back()->mu());
    }
    for (auto* mutex : mutexes) locks_.emplace_back(*mutex);
    const tensorflow::Tensor& first = *variables_[0]->tensor();
    for (const auto& variable : variables_) {
      const tensorflow::Tensor& tensor = *variable->tensor();
      const std::optional<Storage> format = StorageOf(tensor.dtype());
      if (!variable->is_initialized || !tensor.IsInitialized() || !format || tensor.dims() != 2) {
        return Refuse("", "the variable must be an initialised matrix of float32, float16 or ",
                      "bfloat16.");
      }
      if (tensor.dtype() != first.dtype() || tensor.dim_size(1) != first.dim_size(1)) {
        return Refuse("", "the variables must have one width and one dtype.");
      }
      parts.push_back({tensor.data(), tensor.dim_size(0)});
      width = tensor.dim_size(1);
      storage = *format;
    }
    return absl::OkStatus();
  }

  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables_;
  std::list<tensorflow::tf_shared_lock> locks_;  // after variables_, so released before them
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_TABLE_INPUT_H_
