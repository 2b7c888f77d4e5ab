// What a scoring op is asked to do, on any device.
#ifndef TF_SPARSE_CC_KERNELS_SCORE_CALL_H_
#define TF_SPARSE_CC_KERNELS_SCORE_CALL_H_

#include "cc/kernels/table_input.h"
#include "cc/kernels/tensors.h"

namespace tf_sparse {

// The op's checked inputs and its output.
struct ScoreCall {
  static absl::Status OutOfRange() { return Refuse("", "a row or a pick is out of range."); }

  // Checks the inputs' shapes and allocates the output.
  absl::Status Read(tensorflow::OpKernelContext* context, OutputAllocator allocate) {
    const int first = context->num_inputs() - 3;
    TF_RETURN_IF_ERROR(table.Read(context, first));
    rows = &context->input(first);
    const tensorflow::Tensor &pick_tensor = context->input(first + 1),
                             &query_tensor = context->input(first + 2);
    TF_RETURN_IF_ERROR(CheckPicks("", rows->shape(), pick_tensor.shape(), Shape({0})));
    Shape row;
    TF_RETURN_IF_ERROR(CheckMatrices("", first + 2, 1, InputShapes(context), &row));
    if (row.dim_size(0) != table.width) {
      return Refuse("", "queries of shape ", query_tensor.shape().DebugString(),
                    " do not fit rows of width ", table.width, ".");
    }
    picks = Data<int32_t>(pick_tensor);
    queries = InputMatrices(context, first + 2, 1).parts[0];
    TF_RETURN_IF_ERROR(allocate(context, 0, rows->shape()));
    scores = Output<float>(context, 0);
    return absl::OkStatus();
  }

  TableInput table;
  const tensorflow::Tensor* rows;
  const int32_t* picks;
  Matrix queries;
  float* scores;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_SCORE_CALL_H_
