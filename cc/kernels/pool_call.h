// What a pooling op or TfSparseSpread is asked to do, on any device.
#ifndef TF_SPARSE_CC_KERNELS_POOL_CALL_H_
#define TF_SPARSE_CC_KERNELS_POOL_CALL_H_

#include <algorithm>
#include <numeric>
#include <vector>

#include "cc/kernels/table_input.h"
#include "cc/kernels/tensors.h"

namespace tf_sparse {

enum class PoolForm { kBags, kSpread };

// The op's checked inputs and its outputs. The shapes must be in host memory.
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
    TF_RETURN_IF_ERROR(table.Read(context, first));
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

  TableInput table;
  Matrices sums;
  const tensorflow::Tensor* rows;
  const int32_t* bags = nullptr;
  const float* scales;

 private:
  absl::Status ReadSpread(tensorflow::OpKernelContext* context, OutputAllocator allocate) {
    const SliceInputs inputs = SliceInputs::Picked(0, context->num_inputs() - 3);
    Shape row;
    TF_RETURN_IF_ERROR(CheckSlices("", inputs, InputShapes(context), &row));
    TF_RETURN_IF_ERROR(table.Read(context, inputs.matrices));
    rows = &context->input(inputs.picks());
    scales = OptionalScales(context->input(inputs.scales()));
    return AddOutput(context, rows->shape(), allocate);
  }

  absl::Status AddOutput(tensorflow::OpKernelContext* context, tensorflow::TensorShape shape,
                         OutputAllocator allocate) {
    const int64_t count = shape.num_elements(), index = sums.parts.size();
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(sums.width = table.width));
    TF_RETURN_IF_ERROR(allocate(context, index, shape));
    sums.parts.push_back({context->mutable_output(index)->data(), count});
    return absl::OkStatus();
  }
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_POOL_CALL_H_
