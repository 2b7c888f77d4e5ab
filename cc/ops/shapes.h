// The ops' rules on shapes and dtypes. Shape functions apply them to what is known when a graph is
// built, and kernels to the tensors that arrive.
#ifndef TF_SPARSE_CC_OPS_SHAPES_H_
#define TF_SPARSE_CC_OPS_SHAPES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "cc/core/rule_info.h"
#include "cc/core/step.h"
#include "cc/cpu/sort_ids.h"
#include "tensorflow/core/framework/tensor_shape.h"
#include "tensorflow/core/framework/types.h"

namespace tf_sparse {

using Shape = tensorflow::PartialTensorShape;

// Where an op's ids and their gradient are. That is one tensor with a row for each id, or with
// `picked` any number of matrices, and after the ids their picks and scales: see Gradient.
struct SliceInputs {
  static SliceInputs Picked(int first, int matrices) {
    return {first, first + matrices, matrices, true};
  }
  int picks() const { return ids + 1; }
  int scales() const { return ids + 2; }

  int values = 0, ids = 0;
  int matrices = 1;
  bool picked = false;
};

enum class GradientForm { kDense, kRows, kPicked };

// Where the inputs of the apply ops are.
struct ApplyInputs {
  static constexpr int kFixedScalars = 4;
  static constexpr int kRoundingValues = 4;

  int first_scalar() const { return slices.ids + sparse + 2 * slices.picked; }
  int scalars() const { return kFixedScalars + hyperparameters; }
  int rounding() const { return first_scalar() + scalars(); }  // if rounds

  bool sparse = false;
  SliceInputs slices;  // if not sparse, `values` is the gradient
  int states = 0;
  int hyperparameters = 0;
  int rounds = 0;
  Duplicates duplicates = Duplicates::kSum;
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

inline absl::Status BadPick(const std::string& table, int64_t rows) {
  return Refuse(table, "a pick is outside the gradients' ", rows, " rows.");
}

// The largest valid id. Here and in BadIdText, negative `rows` means no upper limit.
inline int64_t MaxId(int64_t rows) { return rows < 0 ? INT64_MAX : rows - 1; }

inline std::string BadIdText(int64_t id, int64_t position, int64_t rows) {
  return absl::StrCat("id ", id, " (at position ", position, ") is ",
                      rows < 0 ? "negative" : absl::StrCat("outside [0, ", rows, ")"),
                      ". Map the ids into range, or make the table larger.");
}

inline std::optional<Storage> StorageOf(tensorflow::DataType dtype) {
  if (dtype == tensorflow::DT_FLOAT) return Storage::kFloat32;
  if (dtype == tensorflow::DT_HALF) return Storage::kFloat16;
  if (dtype == tensorflow::DT_BFLOAT16) return Storage::kBfloat16;
  return std::nullopt;
}

// Reads an apply op's attributes. `Context` is that of a shape function or a kernel's constructor.
template <class Context>
absl::Status ReadApplyAttributes(Context* context, GradientForm form, ApplyInputs* inputs) {
  std::string rule;
  inputs->sparse = form != GradientForm::kDense;
  TF_RETURN_IF_ERROR(context->GetAttr("rule", &rule));
  TF_RETURN_IF_ERROR(context->GetAttr("table", &inputs->table));
  TF_RETURN_IF_ERROR(context->GetAttr("num_states", &inputs->states));
  TF_RETURN_IF_ERROR(context->GetAttr("num_hyperparameters", &inputs->hyperparameters));
  TF_RETURN_IF_ERROR(context->GetAttr("num_rounding", &inputs->rounds));
  inputs->slices = {1 + inputs->states, 2 + inputs->states};
  if (inputs->sparse) {
    std::string duplicates;
    TF_RETURN_IF_ERROR(context->GetAttr("duplicates", &duplicates));
    inputs->duplicates = duplicates == "mean" ? Duplicates::kMean : Duplicates::kSum;
  }
  if (form == GradientForm::kPicked) {
    int matrices;
    TF_RETURN_IF_ERROR(context->GetAttr("N", &matrices));
    inputs->slices = SliceInputs::Picked(1 + inputs->states, matrices);
  }
  const std::string error = RuleCallError(rule, inputs->states, inputs->hyperparameters);
  if (!error.empty()) return Refuse(inputs->table, error);
  inputs->rule = *FindRule(rule);
  return absl::OkStatus();
}

// Sets `row` to all dimensions but the first. In a shape without rows their product may overflow,
// and the methods of Shape that return no status would then end the process.
inline absl::Status RowShape(const std::string& table, const Shape& shape, Shape* row) {
  *row = Shape();
  if (shape.unknown_rank()) return absl::OkStatus();
  const auto dims = shape.dim_sizes();
  if (Shape::BuildPartialTensorShape(absl::MakeSpan(dims).subspan(1), row).ok()) {
    return absl::OkStatus();
  }
  return Refuse(table, "a row of the shape ", shape.DebugString(), " has too many elements.");
}

inline absl::Status CheckIds(const std::string& table, const Shape& ids) {
  if (ids.unknown_rank()) return absl::OkStatus();
  if (ids.dims() != 1) {
    return Refuse(table, "ids must be a vector, but have shape ", ids.DebugString(), ".");
  }
  if (ids.dim_size(0) > kMaxIds) {
    return Refuse(table, "a gradient may hold at most ", kMaxIds, " ids, but has ", ids.dim_size(0),
                  ". Use a smaller batch.");
  }
  return absl::OkStatus();
}

// Checks that the three are vectors of one length, except that `scales` may be empty.
inline absl::Status CheckPicks(const std::string& table, const Shape& ids, const Shape& picks,
                               const Shape& scales) {
  TF_RETURN_IF_ERROR(CheckIds(table, ids));
  const auto fits = [&](const Shape& other) { return other.IsCompatibleWith(ids); };
  if (fits(picks) && (fits(scales) || scales.IsCompatibleWith(Shape({0})))) return absl::OkStatus();
  return Refuse(table, "ids of shape ", ids.DebugString(), " need a pick and a scale each, but ",
                "those have shapes ", picks.DebugString(), " and ", scales.DebugString(), ".");
}

// Inputs [first, first + count) must end in one dimension above 0, which becomes `row`.
// `input_shape(i)` gives an input's shape.
template <class InputShape>
absl::Status CheckMatrices(const std::string& table, int first, int count,
                           const InputShape& input_shape, Shape* row) {
  int64_t width = -1;
  for (int i = first; i < first + count; ++i) {
    const Shape shape = input_shape(i);
    if (shape.unknown_rank()) continue;
    const int64_t columns = shape.dims() == 0 ? 0 : shape.dim_size(shape.dims() - 1);
    if (columns == 0 || (columns > 0 && width > 0 && columns != width)) {
      return Refuse(table, "the matrices must have one width above 0, but one has shape ",
                    shape.DebugString(), ".");
    }
    width = std::max(width, columns);
  }
  *row = Shape({width});
  return absl::OkStatus();
}

// Checks that the ids and their gradient fit, and sets `row` to the shape of one id's gradient.
template <class InputShape>
absl::Status CheckSlices(const std::string& table, const SliceInputs& inputs,
                         const InputShape& input_shape, Shape* row) {
  const Shape ids = input_shape(inputs.ids), values = input_shape(inputs.values);
  if (inputs.picked) {
    TF_RETURN_IF_ERROR(CheckMatrices(table, inputs.values, inputs.matrices, input_shape, row));
    return CheckPicks(table, ids, input_shape(inputs.picks()), input_shape(inputs.scales()));
  }
  TF_RETURN_IF_ERROR(CheckIds(table, ids));
  if (values.dims() == 0) {
    return Refuse(table, "the gradient must have one row for each id, but is a scalar.");
  }
  const int64_t count = ids.unknown_rank() ? -1 : ids.dim_size(0);
  const int64_t rows = values.unknown_rank() ? -1 : values.dim_size(0);
  if (count >= 0 && rows >= 0 && count != rows) {
    return Refuse(table, "the gradient must have one row for each id, but has ", rows, " rows for ",
                  count, " ids.");
  }
  return RowShape(table, values, row);
}

// Checks the shapes and dtypes of an apply op. `variables` is the variable and then its state.
template <class InputShape>
absl::Status CheckApply(const ApplyInputs& inputs, const std::vector<VariableSpec>& variables,
                        const InputShape& input_shape) {
  const std::string& table = inputs.table;
  const Shape& shape = variables[0].shape;
  if (shape.dims() == 0 && (inputs.sparse || inputs.rule.row_state != RowState::kNone)) {
    return Refuse(table, "the variable is a scalar, which has no rows to update.");
  }

  for (int i = 0; i <= inputs.states; ++i) {
    const bool by_row = i > inputs.rule.slots;
    const std::string name = i == 0 ? "the variable" : absl::StrCat("state variable ", i - 1);
    const bool counts = by_row && inputs.rule.row_state == RowState::kInt64;
    const tensorflow::DataType dtype = counts ? tensorflow::DT_INT64 : tensorflow::DT_FLOAT;
    const bool rounded = i == 0 && inputs.rounds > 0 && StorageOf(variables[i].dtype);
    if (variables[i].dtype != tensorflow::DT_INVALID && variables[i].dtype != dtype && !rounded) {
      return Refuse(table, name, " must have dtype ", tensorflow::DataTypeString(dtype),
                    ", but has ", tensorflow::DataTypeString(variables[i].dtype), ".");
    }
    const Shape expected = by_row ? Shape({shape.unknown_rank() ? -1 : shape.dim_size(0)}) : shape;
    if (!variables[i].shape.IsCompatibleWith(expected)) {
      return Refuse(table, name, " must have shape ", expected.DebugString(), ", but has ",
                    variables[i].shape.DebugString(), ".");
    }
  }

  const Shape gradient = input_shape(inputs.slices.values);
  Shape row, variable_row;
  if (inputs.sparse) {
    TF_RETURN_IF_ERROR(CheckSlices(table, inputs.slices, input_shape, &row));
    TF_RETURN_IF_ERROR(RowShape(table, shape, &variable_row));
  }
  if (inputs.sparse ? !row.IsCompatibleWith(variable_row) : !gradient.IsCompatibleWith(shape)) {
    return Refuse(table, "a gradient of shape ", gradient.DebugString(),
                  " does not fit a variable of shape ", shape.DebugString(), ".");
  }

  if (inputs.rounds > 0 &&
      !input_shape(inputs.rounding()).IsCompatibleWith(Shape({ApplyInputs::kRoundingValues}))) {
    return Refuse(table, "rounding must hold ", ApplyInputs::kRoundingValues, " values.");
  }
  static constexpr const char* kNames[] = {"learning_rate", "gradient_scale", "weight_decay", "l2"};
  for (int i = 0; i < inputs.scalars(); ++i) {
    const Shape scalar = input_shape(inputs.first_scalar() + i);
    if (scalar.dims() <= 0) continue;
    const int number = i - ApplyInputs::kFixedScalars;
    return Refuse(table, number < 0 ? kNames[i] : absl::StrCat("hyperparameter ", number),
                  " must be a scalar, but has shape ", scalar.DebugString(), ".");
  }
  return absl::OkStatus();
}

// Locates the inputs of either op that de-duplicates. The last input is the number of rows.
inline SliceInputs DeduplicateInputs(bool picked, int inputs) {
  return picked ? SliceInputs::Picked(0, inputs - 4) : SliceInputs{1, 0};
}

template <class InputShape>
absl::Status CheckDeduplicate(const std::string& table, bool picked, int inputs,
                              const InputShape& input_shape, Shape* row) {
  if (const Shape rows = input_shape(inputs - 1); rows.dims() > 0) {
    return Refuse(table, "rows must be a scalar, but has shape ", rows.DebugString(), ".");
  }
  return CheckSlices(table, DeduplicateInputs(picked, inputs), input_shape, row);
}

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_OPS_SHAPES_H_
