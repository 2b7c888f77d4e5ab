// Views of an op's inputs and outputs, on any device.
#ifndef TF_SPARSE_CC_KERNELS_TENSORS_H_
#define TF_SPARSE_CC_KERNELS_TENSORS_H_

#include "cc/core/matrices.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {

// The floats in one row: the product of all dimensions but the first.
inline int64_t RowWidth(const tensorflow::Tensor& tensor) {
  // With no rows the product could overflow, and nothing needs it.
  return tensor.NumElements() == 0 ? 0 : tensor.NumElements() / tensor.dim_size(0);
}

// Returns a tensor's elements. Those of a slice may be unaligned, which the core allows.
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

template <class T>
T* Output(tensorflow::OpKernelContext* context, int index) {
  return Data<T>(*context->mutable_output(index));
}

// Views inputs [first, first + count), which have passed CheckMatrices, as rows of the last axis.
inline Matrices InputMatrices(tensorflow::OpKernelContext* context, int first, int count) {
  const tensorflow::Tensor& head = context->input(first);
  Matrices all{{}, head.dim_size(head.dims() - 1)};
  for (int i = first; i < first + count; ++i) {
    all.parts.push_back({context->input(i).data(), context->input(i).NumElements() / all.width});
  }
  return all;
}

inline Matrices GradientMatrices(tensorflow::OpKernelContext* context, const SliceInputs& inputs) {
  if (inputs.picked) return InputMatrices(context, inputs.values, inputs.matrices);
  const tensorflow::Tensor& values = context->input(inputs.values);
  return {{{values.data(), values.dim_size(0)}}, RowWidth(values)};
}

using OutputAllocator = absl::Status (*)(tensorflow::OpKernelContext*, int index,
                                         const tensorflow::TensorShape&);

// Allocates the outputs of the ops that de-duplicate.
inline absl::Status AllocateMerged(tensorflow::OpKernelContext* context, int64_t distinct,
                                   const Shape& row, OutputAllocator allocate) {
  tensorflow::TensorShape sums({distinct});
  for (int64_t dim : row.dim_sizes()) TF_RETURN_IF_ERROR(sums.AddDimWithStatus(dim));
  for (int i : {0, 2}) TF_RETURN_IF_ERROR(allocate(context, i, {distinct}));
  return allocate(context, 1, sums);
}

inline absl::Status AllocateUnique(tensorflow::OpKernelContext* context, int64_t distinct,
                                   OutputAllocator allocate) {
  TF_RETURN_IF_ERROR(allocate(context, 0, {distinct}));
  return allocate(context, 1, context->input(0).shape());
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_TENSORS_H_
