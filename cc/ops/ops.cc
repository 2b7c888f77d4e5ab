// Op signatures. Users' graphs store them: add attributes with defaults, or lists of inputs that
// are empty by default, and change nothing else.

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

// A shape that no tensor can have counts as unknown. Shape's constructor would end the process.
Shape KnownShape(InferenceContext* context, ShapeHandle handle) {
  Shape shape;
  const bool valid =
      Shape::BuildPartialTensorShape(context->ShapeHandleToProto(handle), &shape).ok();
  return valid ? shape : Shape();
}

auto InputShapes(InferenceContext* context) {
  return [context](int i) { return KnownShape(context, context->input(i)); };
}

// Rows of this shape, `count` of them.
absl::Status SetRows(InferenceContext* context, int output, int64_t count, const Shape& row) {
  ShapeHandle shape;
  TF_RETURN_IF_ERROR(context->MakeShapeFromPartialTensorShape(row, &shape));
  TF_RETURN_IF_ERROR(context->Concatenate(context->Vector(count), shape, &shape));
  context->set_output(output, shape);
  return absl::OkStatus();
}

template <GradientForm kForm>
absl::Status ApplyShape(InferenceContext* context) {
  ApplyInputs inputs;
  TF_RETURN_IF_ERROR(ReadApplyAttributes(context, kForm, &inputs));
  std::vector<VariableSpec> variables(1 + inputs.states, {tensorflow::DT_INVALID, Shape()});
  for (int i = 0; i <= inputs.states; ++i) {
    const auto* known = context->input_handle_shapes_and_types(i);
    if (known == nullptr || known->empty()) continue;
    variables[i] = {known->front().dtype, KnownShape(context, known->front().shape)};
  }
  return CheckApply(inputs, variables, InputShapes(context));
}

template <bool kPicked>
absl::Status DeduplicateShape(InferenceContext* context) {
  std::string table;
  Shape row;
  TF_RETURN_IF_ERROR(context->GetAttr("table", &table));
  TF_RETURN_IF_ERROR(
      CheckDeduplicate(table, kPicked, context->num_inputs(), InputShapes(context), &row));
  for (int i : {0, 2}) context->set_output(i, context->UnknownShapeOfRank(1));
  return SetRows(context, 1, -1, row);
}

absl::Status SpreadShape(InferenceContext* context) {
  const SliceInputs inputs = SliceInputs::Picked(0, context->num_inputs() - 3);
  Shape row;
  TF_RETURN_IF_ERROR(CheckSlices("", inputs, InputShapes(context), &row));
  return SetRows(context, 0, context->Value(context->Dim(context->input(inputs.ids), 0)), row);
}

absl::Status PackBagsShape(InferenceContext* context) {
  for (int i = 0; i < 4; ++i) context->set_output(i, context->UnknownShapeOfRank(1));
  context->set_output(4, context->Scalar());
  return absl::OkStatus();
}

absl::Status ScoreShape(InferenceContext* context) {
  ShapeHandle rows;
  TF_RETURN_IF_ERROR(context->WithRank(context->input(context->num_inputs() - 3), 1, &rows));
  context->set_output(0, rows);
  return absl::OkStatus();
}

// The caller has checked the ids, picks and bags. A GPU still writes nothing if one is bad, but
// does not wait for the kernel to say so.
#define TF_SPARSE_CHECKED Attr("checked: bool = false")

// The inputs after the gradient, and the attributes, that all apply ops have.
#define TF_SPARSE_RULE_SIGNATURE                              \
  Input("learning_rate: double")                              \
      .Input("gradient_scale: double")                        \
      .Input("weight_decay: double")                          \
      .Input("l2: double")                                    \
      .Input("hyperparameters: num_hyperparameters * double") \
      .Input("rounding: num_rounding * int64")                \
      .Attr("num_rounding: int >= 0 = 0")                     \
      .Attr("rule: string")                                   \
      .Attr("num_states: int >= 0")                           \
      .Attr("num_hyperparameters: int >= 0")                  \
      .Attr("T: {float}")                                     \
      .Attr("counted_rows: list(int) = []")                   \
      .Attr("table: string = ''")

// Merges the gradient's rows by id and applies `rule` (see core/rules.h) once to each row named.
// `states` holds the rule's slots and then its row state, if any. `table` is for messages.
// A float16 or bfloat16 variable needs `rounding`, a vector of the arguments of
// RoundingNoise::Make. `counted_rows` has the first row and the end of each table for which the
// call counts as an update in TfSparseReadTraffic.
REGISTER_OP("TfSparseApplyRows")
    .Input("variable: resource")
    .Input("states: num_states * resource")
    .Input("gradient: T")
    .Input("ids: Tindices")
    .TF_SPARSE_RULE_SIGNATURE.Attr("Tindices: {int32, int64}")
    .TF_SPARSE_CHECKED.Attr("duplicates: {'sum', 'mean'} = 'sum'")
    .SetShapeFn(ApplyShape<GradientForm::kRows>);

// As TfSparseApplyRows, for a gradient of the variable's shape.
REGISTER_OP("TfSparseApplyDense")
    .Input("variable: resource")
    .Input("states: num_states * resource")
    .Input("gradient: T")
    .TF_SPARSE_RULE_SIGNATURE.SetShapeFn(ApplyShape<GradientForm::kDense>);

// As TfSparseApplyRows, for the slices of `ids` and TfSparseSpread(gradients, ids, picks, scales),
// without computing those.
REGISTER_OP("TfSparseApplySpread")
    .Input("variable: resource")
    .Input("states: num_states * resource")
    .Input("gradients: N * T")
    .Input("ids: Tindices")
    .Input("picks: int32")
    .Input("scales: float")
    .TF_SPARSE_RULE_SIGNATURE.Attr("N: int >= 1")
    .TF_SPARSE_CHECKED.Attr("Tindices: {int32, int64}")
    .Attr("duplicates: {'sum', 'mean'} = 'sum'")
    .SetShapeFn(ApplyShape<GradientForm::kPicked>);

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
    .SetShapeFn(DeduplicateShape<false>);

// As TfSparseDeduplicate, for the slices that TfSparseApplySpread takes.
REGISTER_OP("TfSparseDeduplicateSpread")
    .Input("gradients: N * float")
    .Input("ids: Tindices")
    .Input("picks: int32")
    .Input("scales: float")
    .Input("rows: int64")
    .Output("distinct_ids: Tindices")
    .Output("sums: float")
    .Output("counts: int64")
    .Attr("N: int >= 1")
    .Attr("Tindices: {int32, int64}")
    .Attr("table: string = ''")
    .SetShapeFn(DeduplicateShape<true>);

// The distinct ids in ascending order, and each id's place among them. None may be negative.
REGISTER_OP("TfSparseUnique")
    .Input("ids: int64")
    .Output("distinct_ids: int64")
    .Output("places: int32")
    .SetShapeFn([](InferenceContext* context) {
      context->set_output(0, context->UnknownShapeOfRank(1));
      context->set_output(1, context->input(0));
      return absl::OkStatus();
    });

// Row i is row picks[i] of the matrices, one under another, times scales[i] if there are scales.
// The matrices may have any rank: rows run along the last axis. `ids` are not read. They say, for
// whoever finds this op in a graph, which rows of a table of `table_rows` the result is for.
REGISTER_OP("TfSparseSpread")
    .Input("matrices: N * float")
    .Input("ids: Tindices")
    .Input("picks: int32")
    .Input("scales: float")
    .Output("values: float")
    .Attr("N: int >= 1")
    .Attr("Tindices: {int32, int64, complex128}")
    .Attr("table_rows: int = -1")
    .TF_SPARSE_CHECKED.SetShapeFn(SpreadShape);

// Lists the ids of several features as rows of their stacked tables, each with the number of its
// bag and its multiplier. `scales` is empty if all are unweighted sums. `shapes` holds the shape of
// each feature's bags. Each list attribute has an entry for each feature.
//
// A ragged feature takes its row splits from `layouts`, and a sparse one its indices and dense
// shape. A weighted one then takes the same for its weights, and their values from `weights`.
//
// With `key_words`, ids are the keys of dynamic tables and have no range. A string's key is that of
// StringToHashBucketFast with 2^63 - 1 buckets. `rows` then holds the keys, and if `key_words` is 2
// each is followed by its feature's entry of `first_rows`, which is its table's number.
//
// With `columns`, `ids` is one matrix, and each feature is that column of it.
//
// A feature whose entry of `joins` is true shares one output with the feature before it. Such
// features need as many bags each. Their entry of `shapes` is [bags, features], and their ids are
// listed in that order.
//
// Without `raises`, bad input gives empty outputs and the message as `complaint`.
REGISTER_OP("TfSparsePackBags")
    .Input("ids: Tids")
    .Input("layouts: num_layouts * int64")
    .Input("weights: num_weights * float")
    .Output("rows: int64")
    .Output("bags: int32")
    .Output("scales: float")
    .Output("shapes: int64")
    .Output("complaint: string")
    .Attr("Tids: list({int32, int64, string}) >= 1")
    .Attr("num_layouts: int >= 0")
    .Attr("num_weights: int >= 0")
    .Attr("labels: list(string)")
    .Attr("forms: list({'dense', 'ragged', 'sparse'})")
    .Attr("combiners: list({'none', 'sum', 'mean', 'sqrtn'})")
    .Attr("table_rows: list(int)")
    .Attr("first_rows: list(int)")
    .Attr("weighted: list(bool)")
    .Attr("drops_zero: list(bool)")
    .Attr("drops_outside: list(bool)")
    .Attr("raises: bool = true")
    .Attr("key_words: int = 0")
    .Attr("columns: list(int) = []")
    .Attr("joins: list(bool) = []")
    .SetShapeFn(PackBagsShape);

// The inputs after the rows' source, and all else, that both pooling ops have.
#define TF_SPARSE_POOL_SIGNATURE           \
  Input("rows: Tindices")                  \
      .Input("bags: int32")                \
      .Input("scales: float")              \
      .Input("shapes: int64")              \
      .Output("sums: num_outputs * float") \
      .Attr("Tindices: {int32, int64}")    \
      .Attr("num_outputs: int >= 1")       \
      .Attr("ranks: list(int)")            \
      .TF_SPARSE_CHECKED.SetShapeFn(tensorflow::shape_inference::UnknownShape)

// Sums each bag's rows of a float32, float16 or bfloat16 variable, given what TfSparsePackBags
// returned. Output i has the next ranks[i] of `shapes`, and then the width.
// The rows of `others`, which have the same width and dtype, follow those of `variable`.
REGISTER_OP("TfSparsePoolVariable")
    .Input("variable: resource")
    .Input("others: num_others * resource")
    .Attr("num_others: int >= 0 = 0")
    .TF_SPARSE_POOL_SIGNATURE;

// As TfSparsePoolVariable, for rows of matrices, one under another.
REGISTER_OP("TfSparsePool")
    .Input("matrices: N * float")
    .Attr("N: int >= 1")
    .TF_SPARSE_POOL_SIGNATURE;

// The inputs after the rows' source, and all else, that both scoring ops have.
#define TF_SPARSE_SCORE_SIGNATURE       \
  Input("rows: Tindices")               \
      .Input("picks: int32")            \
      .Input("queries: float")          \
      .Output("scores: float")          \
      .Attr("Tindices: {int32, int64}") \
      .TF_SPARSE_CHECKED.SetShapeFn(ScoreShape)

// Score i is the dot product of row rows[i] of the variables, which are as for
// TfSparsePoolVariable, with query picks[i]. The queries may have any rank: each runs along the
// last axis.
REGISTER_OP("TfSparseScoreVariable")
    .Input("variable: resource")
    .Input("others: num_others * resource")
    .Attr("num_others: int >= 0")
    .TF_SPARSE_SCORE_SIGNATURE;

// As TfSparseScoreVariable, for rows of matrices, one under another.
REGISTER_OP("TfSparseScore")
    .Input("matrices: N * float")
    .Attr("N: int >= 1")
    .TF_SPARSE_SCORE_SIGNATURE;

// Why the CUDA kernels cannot run on the GPU that this is placed on, or empty if they can.
REGISTER_OP("TfSparseCudaProblem")
    .Output("problem: string")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

// Asks for huge pages under a variable: see cpu/huge_pages.h.
REGISTER_OP("TfSparseUseHugePages")
    .Input("variable: resource")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

// ResourceScatterUpdate for distinct ids, of which any that is out of range is passed over. On a
// GPU that op overflows past 2^31 elements, and takes the whole variable to the host and back if it
// holds integers or if determinism is on.
REGISTER_OP("TfSparseWriteRows")
    .Input("variable: resource")
    .Input("ids: int64")
    .Input("values: T")
    .Attr("T: {half, bfloat16, float, double, int64}")
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

// Until its tensor is freed, the CPU's apply ops in this process count their tables' distinct rows.
// With `by_row` they also count how many updates have each row.
REGISTER_OP("TfSparseWatchTraffic")
    .Input("by_row: bool")
    .Output("watch: variant")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

// Returns RowTraffic::Totals (cpu/row_traffic.h) of the table that begins at `first_row`, and the
// counts of so many rows from there on.
REGISTER_OP("TfSparseReadTraffic")
    .Input("variable: resource")
    .Input("first_row: int64")
    .Input("count: int64")
    .Output("totals: int64")
    .Output("by_row: int64")
    .SetShapeFn(tensorflow::shape_inference::UnknownShape);

// Waits until nobody in this process has a turn at any of the tables, which go by any numbers. The
// turn lasts until TfSparseEndTurn, or until its tensor is freed. The stock MutexLock would cost a
// step two changes of thread, and lets a second caller in when one that waits is cancelled.
REGISTER_OP("TfSparseTakeTurn")
    .Output("turn: variant")
    .Attr("tables: list(int)")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

REGISTER_OP("TfSparseEndTurn")
    .Input("turn: variant")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::NoOutputs);

}  // namespace
}  // namespace tf_sparse
