// Host kernels of the ops that read rows.

#include <string>
#include <vector>

#include "cc/cpu/pack_bags.h"
#include "cc/cpu/pool.h"
#include "cc/cpu/score.h"
#include "cc/kernels/features_input.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/launch.h"
#include "cc/kernels/pool_call.h"
#include "cc/kernels/score_call.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

class PackBagsKernel : public GuardedKernel {
 public:
  explicit PackBagsKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("raises", &raises_));
    OP_REQUIRES_OK(context, context->GetAttr("num_layouts", &layouts_));
    OP_REQUIRES_OK(context, context->GetAttr("key_words", &key_words_));
    OP_REQUIRES(context, 0 <= key_words_ && key_words_ <= 2, Refuse("", "key_words is 0, 1 or 2."));
    OP_REQUIRES_OK(context, ReadSpecs(context));
  }

  absl::Status Run(OpKernelContext* context) const override {
    const absl::Status status = Pack(context);
    if (raises_ || !absl::IsInvalidArgument(status)) {
      TF_RETURN_IF_ERROR(status);
    }
    for (int i = 0; i < kComplaint && !status.ok(); ++i) {
      context->set_output(i, Tensor(output_type(i), {0}));
    }
    context->set_output(kComplaint, Tensor(std::string(status.message())));
    return absl::OkStatus();
  }

 private:
  static constexpr int kComplaint = 4;

  absl::Status ReadSpecs(OpKernelConstruction* context) {
    std::vector<std::string> labels, forms, combiners;
    std::vector<int64_t> rows, first_rows, columns;
    std::vector<bool> weighted, drops_zero, drops_outside, joins;
    tensorflow::DataTypeVector ids;
    TF_RETURN_IF_ERROR(context->GetAttr("Tids", &ids));
    TF_RETURN_IF_ERROR(context->GetAttr("columns", &columns));
    TF_RETURN_IF_ERROR(context->GetAttr("joins", &joins));
    if (!columns.empty() && ids.size() != 1) return Refuse("", "columns need one matrix of ids.");
    const size_t count = std::max(ids.size(), columns.size());
    absl::Status status;
    const auto read = [&](const char* name, auto* values) {
      status.Update(context->GetAttr(name, values));
      if (values->size() != count) status.Update(Refuse("", name, " needs one for each feature."));
    };
    read("labels", &labels);
    read("forms", &forms);
    read("combiners", &combiners);
    read("table_rows", &rows);
    read("first_rows", &first_rows);
    read("weighted", &weighted);
    read("drops_zero", &drops_zero);
    read("drops_outside", &drops_outside);
    if (joins.empty()) joins.resize(count);
    if (joins.size() != count) return Refuse("", "joins needs one for each feature.");
    TF_RETURN_IF_ERROR(status);

    tables_ = first_rows;
    int layouts = 0, weights = 0;
    for (size_t i = 0; i < count; ++i) {
      if (std::min(rows[i], first_rows[i]) < 0 || rows[i] > INT64_MAX - first_rows[i]) {
        return Refuse("", labels[i], "the table's rows are out of range.");
      }
      FeatureSpec& spec = specs_.emplace_back();
      spec.label = labels[i];
      spec.form = forms[i] == "dense"    ? Form::kDense
                  : forms[i] == "ragged" ? Form::kRagged
                                         : Form::kSparse;
      if (!columns.empty()) spec.column = columns[i];
      spec.feature.joins = i > 0 && joins[i];
      spec.pooled = combiners[i] != "none";
      spec.weighted = weighted[i];
      spec.feature.rows = rows[i];
      spec.feature.keyed = key_words_ > 0;
      spec.feature.first_row = key_words_ > 0 ? 0 : first_rows[i];
      spec.feature.combiner = combiners[i] == "mean"    ? Combiner::kMean
                              : combiners[i] == "sqrtn" ? Combiner::kSqrtn
                                                        : Combiner::kSum;
      spec.feature.drops_zero = drops_zero[i];
      spec.feature.drops_outside = drops_outside[i];
      layouts += LayoutTensors(spec.form) * (1 + spec.weighted);
      weights += spec.weighted;
    }
    if (layouts != layouts_ || context->num_inputs() != int(ids.size()) + layouts + weights) {
      return Refuse("", "These features need ", layouts, " layouts and ", weights, " weights.");
    }
    return absl::OkStatus();
  }

  // Packs the features' bags, and sets the outputs only if that succeeds.
  absl::Status Pack(OpKernelContext* context) const {
    FeaturesInput input;
    TF_RETURN_IF_ERROR(input.Read(context, specs_, layouts_));
    IntraOpTeam team(context);
    const BagPacker packer(input.features, team);
    const int64_t sizes[] = {packer.kept() * std::max(key_words_, 1), packer.kept(),
                             packer.scaled() ? packer.kept() : 0,
                             static_cast<int64_t>(input.shapes.size())};
    Tensor outputs[kComplaint];
    for (int i = 0; i < kComplaint; ++i) {
      TF_RETURN_IF_ERROR(AllocateKept(output_type(i), {sizes[i]}, &outputs[i]));
    }
    if (const auto bad = packer.Write(Data<int64_t>(outputs[0]), Data<int32_t>(outputs[1]),
                                      Data<float>(outputs[2]), team)) {
      const FeatureSpec& spec = specs_[bad->feature];
      return Refuse("", spec.label, BadIdText(bad->id, bad->position, spec.feature.rows),
                    " To read zeros, set out_of_range=\"zeros\".");
    }
    if (key_words_ == 2) {
      packer.AddTables(tables_, Data<int32_t>(outputs[1]), Data<int64_t>(outputs[0]));
    }
    std::copy(input.shapes.begin(), input.shapes.end(), Data<int64_t>(outputs[3]));
    for (int i = 0; i < kComplaint; ++i) context->set_output(i, outputs[i]);
    return absl::OkStatus();
  }

  std::vector<FeatureSpec> specs_;
  std::vector<int64_t> tables_;  // of each feature, if they are dynamic
  int layouts_, key_words_;
  bool raises_;
};

template <PoolForm kForm>
class PoolKernel : public GuardedKernel {
 public:
  explicit PoolKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    if (kForm != PoolForm::kSpread) OP_REQUIRES_OK(context, context->GetAttr("ranks", &ranks_));
  }

  absl::Status Run(OpKernelContext* context) const override {
    PoolCall call;
    TF_RETURN_IF_ERROR(call.Read(context, kForm, ranks_, AllocateKeptOutput));
    IntraOpTeam team(context);
    const bool valid = WithIndices(*call.rows, [&](const auto* rows) {
      return Pool(StackedRows(call.table, !call.table.is_stored()), rows, call.bags, call.scales,
                  call.rows->NumElements(), call.sums, team);
    });
    return valid ? absl::OkStatus() : PoolCall::OutOfRange();
  }

 private:
  std::vector<int> ranks_;
};

// Copies the picked rows, unless they are all the rows of one matrix, in order and unscaled. The
// output then shares that matrix's buffer.
class SpreadKernel : public PoolKernel<PoolForm::kSpread> {
 public:
  using PoolKernel::PoolKernel;

  absl::Status Run(OpKernelContext* context) const override {
    const SliceInputs inputs = SliceInputs::Picked(0, context->num_inputs() - 3);
    Shape row;
    TF_RETURN_IF_ERROR(CheckSlices("", inputs, InputShapes(context), &row));
    const Tensor &matrix = context->input(inputs.values), &picks = context->input(inputs.picks());
    const int64_t count = picks.NumElements(), width = row.dim_size(0);
    const bool is_identity = inputs.matrices == 1 && matrix.NumElements() / width == count &&
                             !OptionalScales(context->input(inputs.scales())) &&
                             CountsUp(Data<int32_t>(picks), count, 0, SupportedIsas().back());
    // TensorFlow's kernels end the process if they are given an unaligned slice.
    if (!is_identity || !matrix.IsAligned()) return PoolKernel::Run(context);
    Tensor values;
    TF_RETURN_IF_ERROR(values.BitcastFrom(matrix, matrix.dtype(), {count, width}));
    context->set_output(0, values);
    return absl::OkStatus();
  }
};

class ScoreKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(OpKernelContext* context) const override {
    ScoreCall call;
    TF_RETURN_IF_ERROR(call.Read(context, AllocateKeptOutput));
    IntraOpTeam team(context);
    const bool valid = WithIndices(*call.rows, [&](const auto* rows) {
      return Score(StackedRows(call.table, !call.table.is_stored()), rows, call.queries, call.picks,
                   call.rows->NumElements(), call.scores, team);
    });
    return valid ? absl::OkStatus() : ScoreCall::OutOfRange();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparsePackBags").Device("CPU"), PackBagsKernel);
// Its outputs' sizes depend on the ids, so on a GPU too it is the host that packs.
REGISTER_KERNEL_BUILDER(Name("TfSparsePackBags")
                            .Device("GPU")
                            .HostMemory("ids")
                            .HostMemory("layouts")
                            .HostMemory("weights")
                            .HostMemory("rows")
                            .HostMemory("bags")
                            .HostMemory("scales")
                            .HostMemory("shapes")
                            .HostMemory("complaint"),
                        PackBagsKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparsePoolVariable").Device("CPU"), PoolKernel<PoolForm::kBags>);
REGISTER_KERNEL_BUILDER(Name("TfSparsePool").Device("CPU"), PoolKernel<PoolForm::kBags>);
REGISTER_KERNEL_BUILDER(Name("TfSparseSpread").Device("CPU"), SpreadKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseScoreVariable").Device("CPU"), ScoreKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseScore").Device("CPU"), ScoreKernel);

}  // namespace
}  // namespace tf_sparse
