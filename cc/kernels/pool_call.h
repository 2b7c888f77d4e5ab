// What a pooling op or TfSparseSpread is asked to do, on any device.
#ifndef TF_SPARSE_CC_KERNELS_POOL_CALL_H_
#define TF_SPARSE_CC_KERNELS_POOL_CALL_H_

#include <algorithm>
#include <list>
#include <numeric>
#include <optional>
#include <set>
#include <vector>

#include "cc/kernels/tensors.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_sparse {

enum class PoolForm { kVariable, kMatrices, kSpread };

// The op's checked inputs and its outputs. It holds a reader's lock on the variables for as long as
// it lives. The shapes must be in host memory.
class PoolCall {
 public:
  static absl::Status OutOfRange() {
    return Refuse("", "a row, pick or bag is out of range or out of order.");
  }

  // Checks the inputs' shapes and allocates the outputs. `ranks` is the pooling ops' attribute.
  absl::Status Read(tensorflow::OpKernelContext* context, PoolForm form,
                    const std::vector<int>& ranks, OutputAllocator allocate) {
    if (form == PoolForm::kSpread) return ReadSpread(context, allocate);
    const int first = context->num_inputs() - 4;
    if (form == PoolForm::kVariable) {
      TF_RETURN_IF_ERROR(ReadVariables(context, first));
    } else {
      Shape row;
      TF_RETURN_IF_ERROR(CheckMatrices("", 0, first, InputShapes(context), &row));
      table = InputMatrices(context, 0, first);
    }
    rows = &context->input(first);
    const tensorflow::Tensor &bag_tensor = context->input(first + 1),
                             &scale_tensor = context->input(first + 2),
                             &shapes = context->input(first + 3);
    TF_RETURN_IF_ERROR(CheckPicks("", rows->shape(), bag_tensor.shape(), scale_tensor.shape()));
    bags = Data<int32_t>(bag_tensor);
    scales = OptionalScales(scale_tensor);
    if (static_cast<int>(ranks.size()) != context->num_outputs() ||
        *std::min_element(ranks.begin(), ranks.end()) < 0 ||
        std::accumulate(ranks.begin(), ranks.end(), int64_t{0}) != shapes.NumElements()) {
      return Refuse("", "the shapes do not fit the ranks.");
    }
    const int64_t* dims = Data<int64_t>(shapes);
    for (size_t rank : ranks) {
      tensorflow::TensorShape shape;
      TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape({dims, rank}, &shape));
      TF_RETURN_IF_ERROR(AddOutput(context, shape, allocate));
      dims += rank;
    }
    return absl::OkStatus();
  }

  Matrices table, sums;
  const tensorflow::Tensor* rows;
  const int32_t* bags = nullptr;
  const float* scales;

 private:
  absl::Status ReadSpread(tensorflow::OpKernelContext* context, OutputAllocator allocate) {
    const SliceInputs inputs = SliceInputs::Picked(0, context->num_inputs() - 3);
    Shape row;
    TF_RETURN_IF_ERROR(CheckSlices("", inputs, InputShapes(context), &row));
    table = InputMatrices(context, 0, inputs.matrices);
    rows = &context->input(inputs.picks());
    scales = OptionalScales(context->input(inputs.scales()));
    return AddOutput(context, rows->shape(), allocate);
  }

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
      const std::optional<Storage> storage = StorageOf(tensor.dtype());
      if (!variable->is_initialized || !tensor.IsInitialized() || !storage || tensor.dims() != 2) {
        return Refuse("", "the variable must be an initialised matrix of float32, float16 or ",
                      "bfloat16.");
      }
      if (tensor.dtype() != first.dtype() || tensor.dim_size(1) != first.dim_size(1)) {
        return Refuse("", "the variables must have one width and one dtype.");
      }
      table.parts.push_back({tensor.data(), tensor.dim_size(0)});
      table.width = tensor.dim_size(1);
      table.storage = *storage;
    }
    return absl::OkStatus();
  }

  absl::Status AddOutput(tensorflow::OpKernelContext* context, tensorflow::TensorShape shape,
                         OutputAllocator allocate) {
    const int64_t count = shape.num_elements(), index = sums.parts.size();
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(sums.width = table.width));
    TF_RETURN_IF_ERROR(allocate(context, index, shape));
    sums.parts.push_back({context->mutable_output(index)->data(), count});
    return absl::OkStatus();
  }

  std::vector<tensorflow::core::RefCountPtr<tensorflow::Var>> variables_;
  std::list<tensorflow::tf_shared_lock> locks_;  // after variables_, so released before them
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_POOL_CALL_H_
