// Op signatures. Users' graphs store them: add attributes with defaults, and change nothing else.

#include <string>
#include <vector>

#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_sparse {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ShapeHandle;

Shape KnownShape(InferenceContext* context, ShapeHandle handle) {
  return Shape(context->ShapeHandleToProto(handle));
}

template <bool kSparse>
absl::Status ApplyShape(InferenceContext* context) {
  ApplyInputs inputs;
  TF_RETURN_IF_ERROR(ReadApplyAttributes(context, kSparse, &inputs));
  std::vector<VariableSpec> variables(1 + inputs.states, {tensorflow::DT_INVALID, Shape()});
  for (int i = 0; i <= inputs.states; ++i) {
    const auto* known = context->input_handle_shapes_and_types(i);
    if (known == nullptr || known->empty()) continue;
    variables[i] = {known->front().dtype, KnownShape(context, known->front().shape)};
  }
  return CheckApply(inputs, variables,
                    [&](int i) { return KnownShape(context, context->input(i)); });
}

absl::Status DeduplicateShape(InferenceContext* context) {
  std::string table;
  TF_RETURN_IF_ERROR(context->GetAttr("table", &table));
  const auto shape = [&](int i) { return KnownShape(context, context->input(i)); };
  TF_RETURN_IF_ERROR(CheckDeduplicate(table, shape(0), shape(1), shape(2)));
  const auto distinct = context->UnknownDim();
  ShapeHandle sums;
  TF_RETURN_IF_ERROR(context->ReplaceDim(context->input(1), 0, distinct, &sums));
  context->set_output(0, context->Vector(distinct));
  context->set_output(1, sums);
  context->set_output(2, context->Vector(distinct));
  return absl::OkStatus();
}

// The inputs after the gradient, and the attributes, that both apply ops have.
#define TF_SPARSE_RULE_SIGNATURE                              \
  Input("learning_rate: double")                              \
      .Input("gradient_scale: double")                        \
      .Input("weight_decay: double")                          \
      .Input("l2: double")                                    \
      .Input("hyperparameters: num_hyperparameters * double") \
      .Attr("rule: string")                                   \
      .Attr("num_states: int >= 0")                           \
      .Attr("num_hyperparameters: int >= 0")                  \
      .Attr("T: {float}")                                     \
      .Attr("table: string = ''")

// Merges the gradient's rows by id and applies `rule` (see core/rules.h) once to each row named.
// `states` holds the rule's slots and then its row counts, if any. `table` is for messages.
REGISTER_OP("TfSparseApplyRows")
    .Input("variable: resource")
    .Input("states: num_states * resource")
    .Input("gradient: T")
    .Input("ids: Tindices")
    .TF_SPARSE_RULE_SIGNATURE.Attr("Tindices: {int32, int64}")
    .Attr("duplicates: {'sum', 'mean'} = 'sum'")
    .SetShapeFn(ApplyShape<true>);

// The same for a gradient of the variable's own shape.
REGISTER_OP("TfSparseApplyDense")
    .Input("variable: resource")
    .Input("states: num_states * resource")
    .Input("gradient: T")
    .TF_SPARSE_RULE_SIGNATURE.SetShapeFn(ApplyShape<false>);

// The distinct ids in ascending order, the sum of each one's rows, and how often each occurs.
// Ids must be below `rows`, unless that is negative.
REGISTER_OP("TfSparseDeduplicate")
    .Input("ids: Tindices")
    .Input("values: T")
    .Input("rows: int64")
    .Output("distinct_ids: Tindices")
    .Output("sums: T")
    .Output("counts: int64")
    .Attr("T: {float}")
    .Attr("Tindices: {int32, int64}")
    .Attr("table: string = ''")
    .SetShapeFn(DeduplicateShape);

// See cpu/huge_pages.h.
REGISTER_OP("TfSparseUseHugePages")
    .Input("variable: resource")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

}  // namespace
}  // namespace tf_sparse
