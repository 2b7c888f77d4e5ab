// What TfSparseWriteRows is asked to do, on any device.
#ifndef TF_SPARSE_CC_KERNELS_WRITE_CALL_H_
#define TF_SPARSE_CC_KERNELS_WRITE_CALL_H_

#include "cc/core/row_write.h"
#include "cc/kernels/locked_variables.h"
#include "cc/kernels/tensors.h"

namespace tf_sparse {

// Checks the inputs and, unless there is nothing to write, calls write(RowWrite) under the lock.
// `copy` is for LockedVariables::PrepareToWrite.
template <class Copy, class Write>
absl::Status WithRowWrite(tensorflow::OpKernelContext* context, const Copy& copy,
                          const Write& write) {
  LockedVariables variables;
  TF_RETURN_IF_ERROR(variables.Lock(context, 1, ""));
  const tensorflow::Tensor &array = variables.tensor(0), &ids = context->input(1),
                           &values = context->input(2);
  TF_RETURN_IF_ERROR(CheckIds("", ids.shape()));
  bool fits = array.dims() > 0 && array.dtype() == values.dtype();
  if (fits && values.dims() > 0) {
    fits = values.dims() == array.dims() && values.dim_size(0) == ids.NumElements();
    for (int i = 1; fits && i < array.dims(); ++i) fits = values.dim_size(i) == array.dim_size(i);
  }
  if (!fits) {
    return Refuse("", "the values must be a scalar or a row for each id, in the variable's dtype.");
  }
  if (array.NumElements() == 0 || ids.NumElements() == 0) return absl::OkStatus();
  TF_RETURN_IF_ERROR(variables.PrepareToWrite(context, true, copy));
  write(RowWrite{array.data(), array.dim_size(0), RowWidth(array),
                 tensorflow::DataTypeSize(array.dtype()), Data<int64_t>(ids), ids.NumElements(),
                 values.data(), values.dims() == 0});
  return absl::OkStatus();
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_WRITE_CALL_H_
