// The ops' rules on shapes and dtypes. Shape functions apply them to what is known when a graph is
// built, and kernels to the tensors that arrive.
#ifndef TF_SPARSE_CC_OPS_SHAPES_H_
#define TF_SPARSE_CC_OPS_SHAPES_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "cc/core/rule_info.h"
#include "cc/cpu/sort_ids.h"
#include "tensorflow/core/framework/tensor_shape.h"
#include "tensorflow/core/framework/types.h"

namespace tf_sparse {

using Shape = tensorflow::PartialTensorShape;

// Where the inputs of the two apply ops are.
struct ApplyInputs {
  static constexpr int kFixedScalars = 4;

  int gradient() const { return 1 + states; }
  int ids() const { return gradient() + 1; }  // if sparse
  int first_scalar() const { return gradient() + 1 + sparse; }
  int scalars() const { return kFixedScalars + hyperparameters; }

  bool sparse = false;
  int states = 0;
  int hyperparameters = 0;
  std::string table;
  RuleInfo rule{};
};

struct VariableSpec {
  tensorflow::DataType dtype;  // DT_INVALID if unknown
  Shape shape;
};

template <class... Parts>
absl::Status Refuse(const std::string& table, const Parts&... parts) {
  return absl::InvalidArgumentError(
      absl::StrCat(table.empty() ? "" : absl::StrCat("Table '", table, "': "), parts...));
}

// `Context` is that of a shape function or of a kernel's constructor.
template <class Context>
absl::Status ReadApplyAttributes(Context* context, bool sparse, ApplyInputs* inputs) {
  std::string rule;
  inputs->sparse = sparse;
  TF_RETURN_IF_ERROR(context->GetAttr("rule", &rule));
  TF_RETURN_IF_ERROR(context->GetAttr("table", &inputs->table));
  TF_RETURN_IF_ERROR(context->GetAttr("num_states", &inputs->states));
  TF_RETURN_IF_ERROR(context->GetAttr("num_hyperparameters", &inputs->hyperparameters));
  const std::string error = RuleCallError(rule, inputs->states, inputs->hyperparameters);
  if (!error.empty()) return Refuse(inputs->table, error);
  inputs->rule = *FindRule(rule);
  return absl::OkStatus();
}

inline Shape RowShape(const Shape& shape) {
  if (shape.unknown_rank()) return shape;
  Shape row = shape;
  row.RemoveDim(0);
  return row;
}

inline absl::Status CheckSlices(const std::string& table, const Shape& ids, const Shape& values) {
  if (!ids.unknown_rank() && ids.dims() != 1) {
    return Refuse(table, "ids must be a vector, but have shape ", ids.DebugString(), ".");
  }
  if (values.dims() == 0) {
    return Refuse(table, "the gradient must have one row for each id, but is a scalar.");
  }
  const int64_t count = ids.unknown_rank() ? -1 : ids.dim_size(0);
  const int64_t rows = values.unknown_rank() ? -1 : values.dim_size(0);
  if (count >= 0 && rows >= 0 && count != rows) {
    return Refuse(table, "the gradient must have one row for each id, but has ", rows, " rows for ",
                  count, " ids.");
  }
  if (count > kMaxIds) {
    return Refuse(table, "a gradient may hold at most ", kMaxIds, " ids, but has ", count,
                  ". Use a smaller batch.");
  }
  return absl::OkStatus();
}

// `variables` is the variable and then its state. `input_shape(i)` gives any other input's shape.
template <class InputShape>
absl::Status CheckApply(const ApplyInputs& inputs, const std::vector<VariableSpec>& variables,
                        const InputShape& input_shape) {
  const std::string& table = inputs.table;
  const Shape& shape = variables[0].shape;
  if (shape.dims() == 0 && (inputs.sparse || inputs.rule.counts_rows)) {
    return Refuse(table, "the variable is a scalar, which has no rows to update.");
  }

  for (int i = 0; i <= inputs.states; ++i) {
    const bool counts = i > inputs.rule.slots;
    const std::string name = i == 0 ? "the variable" : absl::StrCat("state variable ", i - 1);
    const tensorflow::DataType dtype = counts ? tensorflow::DT_INT64 : tensorflow::DT_FLOAT;
    if (variables[i].dtype != tensorflow::DT_INVALID && variables[i].dtype != dtype) {
      return Refuse(table, name, " must have dtype ", tensorflow::DataTypeString(dtype),
                    ", but has ", tensorflow::DataTypeString(variables[i].dtype), ".");
    }
    const Shape expected = counts ? Shape({shape.unknown_rank() ? -1 : shape.dim_size(0)}) : shape;
    if (!variables[i].shape.IsCompatibleWith(expected)) {
      return Refuse(table, name, " must have shape ", expected.DebugString(), ", but has ",
                    variables[i].shape.DebugString(), ".");
    }
  }

  const Shape gradient = input_shape(inputs.gradient());
  if (inputs.sparse) TF_RETURN_IF_ERROR(CheckSlices(table, input_shape(inputs.ids()), gradient));
  if (inputs.sparse ? !RowShape(gradient).IsCompatibleWith(RowShape(shape))
                    : !gradient.IsCompatibleWith(shape)) {
    return Refuse(table, "a gradient of shape ", gradient.DebugString(),
                  " does not fit a variable of shape ", shape.DebugString(), ".");
  }

  static constexpr const char* kNames[] = {"learning_rate", "gradient_scale", "weight_decay", "l2"};
  for (int i = 0; i < inputs.scalars(); ++i) {
    const Shape scalar = input_shape(inputs.first_scalar() + i);
    if (scalar.dims() <= 0) continue;
    const int own = i - ApplyInputs::kFixedScalars;
    return Refuse(table, own < 0 ? kNames[i] : absl::StrCat("hyperparameter ", own),
                  " must be a scalar, but has shape ", scalar.DebugString(), ".");
  }
  return absl::OkStatus();
}

inline absl::Status CheckDeduplicate(const std::string& table, const Shape& ids,
                                     const Shape& values, const Shape& rows) {
  if (rows.dims() > 0) {
    return Refuse(table, "rows must be a scalar, but has shape ", rows.DebugString(), ".");
  }
  return CheckSlices(table, ids, values);
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_OPS_SHAPES_H_
