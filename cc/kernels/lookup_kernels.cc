// CPU kernels of the ops that read rows.

#include <string>
#include <vector>

#include "cc/cpu/pack_bags.h"
#include "cc/cpu/pool.h"
#include "cc/kernels/features_input.h"
#include "cc/kernels/launch.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

class PackBagsKernel : public OpKernel {
 public:
  explicit PackBagsKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("raises", &raises_));
    OP_REQUIRES_OK(context, context->GetAttr("num_layouts", &layouts_));
    OP_REQUIRES_OK(context, ReadSpecs(context));
  }

  void Compute(OpKernelContext* context) override {
    const absl::Status status = Pack(context);
    if (raises_ || !absl::IsInvalidArgument(status)) OP_REQUIRES_OK(context, status);
    for (int i = 0; i < kComplaint && !status.ok(); ++i) {
      context->set_output(i, Tensor(output_type(i), {0}));
    }
    context->set_output(kComplaint, Tensor(std::string(status.message())));
  }

 private:
  static constexpr int kComplaint = 4;

  absl::Status ReadSpecs(OpKernelConstruction* context) {
    std::vector<std::string> labels, forms, combiners;
    std::vector<int64_t> rows, first_rows;
    std::vector<bool> weighted, drops_zero, drops_outside;
    tensorflow::DataTypeVector ids;
    TF_RETURN_IF_ERROR(context->GetAttr("Tids", &ids));
    absl::Status status;
    const auto read = [&](const char* name, auto* values) {
      status.Update(context->GetAttr(name, values));
      if (values->size() != ids.size()) status.Update(Refuse("", name, " needs one for each ids."));
    };
    read("labels", &labels);
    read("forms", &forms);
    read("combiners", &combiners);
    read("table_rows", &rows);
    read("first_rows", &first_rows);
    read("weighted", &weighted);
    read("drops_zero", &drops_zero);
    read("drops_outside", &drops_outside);
    TF_RETURN_IF_ERROR(status);

    int layouts = 0, weights = 0;
    for (size_t i = 0; i < ids.size(); ++i) {
      if (std::min(rows[i], first_rows[i]) < 0 || rows[i] > INT64_MAX - first_rows[i]) {
        return Refuse("", labels[i], "the table's rows are out of range.");
      }
      FeatureSpec& spec = specs_.emplace_back();
      spec.label = labels[i];
      spec.form = forms[i] == "dense"    ? Form::kDense
                  : forms[i] == "ragged" ? Form::kRagged
                                         : Form::kSparse;
      spec.pooled = combiners[i] != "none";
      spec.weighted = weighted[i];
      spec.feature.rows = rows[i];
      spec.feature.first_row = first_rows[i];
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

  // Sets the outputs only if it succeeds.
  absl::Status Pack(OpKernelContext* context) const {
    FeaturesInput input;
    TF_RETURN_IF_ERROR(input.Read(context, specs_, layouts_));
    IntraOpTeam team(context);
    const BagPacker packer(input.features, team);
    const int64_t sizes[] = {packer.kept(), packer.kept(), packer.scaled() ? packer.kept() : 0,
                             static_cast<int64_t>(input.shapes.size())};
    Tensor outputs[kComplaint];
    for (int i = 0; i < kComplaint; ++i) {
      TF_RETURN_IF_ERROR(AllocateKept(output_type(i), Shape({sizes[i]}), &outputs[i]));
    }
    if (const auto bad = packer.Write(Data<int64_t>(outputs[0]), Data<int32_t>(outputs[1]),
                                      Data<float>(outputs[2]), team)) {
      const FeatureSpec& spec = specs_[bad->feature];
      return Refuse("", spec.label, BadIdText(bad->id, bad->position, spec.feature.rows),
                    " To read zeros, set out_of_range=\"zeros\".");
    }
    std::copy(input.shapes.begin(), input.shapes.end(), Data<int64_t>(outputs[3]));
    for (int i = 0; i < kComplaint; ++i) context->set_output(i, outputs[i]);
    return absl::OkStatus();
  }

  std::vector<FeatureSpec> specs_;
  int layouts_;
  bool raises_;
};

template <bool kVariable>
class PoolKernel : public OpKernel {
 public:
  explicit PoolKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("ranks", &ranks_));
  }

  void Compute(OpKernelContext* context) override {
    if (kVariable) {
      OP_REQUIRES_OK(context, FromVariable(context));
    } else {
      Shape row;
      const int matrices = context->num_inputs() - kOtherInputs;
      OP_REQUIRES_OK(context, CheckMatrices("", 0, matrices, InputShapes(context), &row));
      OP_REQUIRES_OK(context, From(context, Stack(context, 0, matrices)));
    }
  }

 private:
  static constexpr int kOtherInputs = 4;

  absl::Status FromVariable(OpKernelContext* context) const {
    if (context->input(0).NumElements() != 1) return Refuse("", "input 0 is not one variable.");
    tensorflow::core::RefCountPtr<tensorflow::Var> variable;
    TF_RETURN_IF_ERROR(tensorflow::LookupResource(
        context, context->input(0).flat<tensorflow::ResourceHandle>()(0), &variable));
    const tensorflow::tf_shared_lock lock(*variable->mu());
    const Tensor& table = *variable->tensor();
    const std::optional<Storage> storage = StorageOf(table.dtype());
    if (!variable->is_initialized || !table.IsInitialized() || !storage || table.dims() != 2) {
      return Refuse("", "the variable must be an initialised matrix of float32, float16 or ",
                    "bfloat16.");
    }
    return From(context, {{{table.data(), table.dim_size(0)}}, table.dim_size(1), *storage});
  }

  absl::Status From(OpKernelContext* context, const StackedRows& table) const {
    const int first = context->num_inputs() - kOtherInputs;
    const Tensor &rows = context->input(first), &bags = context->input(first + 1),
                 &scales = context->input(first + 2), &shapes = context->input(first + 3);
    TF_RETURN_IF_ERROR(CheckPicks("", rows.shape(), bags.shape(), scales.shape()));
    if (static_cast<int>(ranks_.size()) != context->num_outputs() ||
        *std::min_element(ranks_.begin(), ranks_.end()) < 0 ||
        std::accumulate(ranks_.begin(), ranks_.end(), int64_t{0}) != shapes.NumElements()) {
      return Refuse("", "the shapes do not fit the ranks.");
    }
    std::vector<Matrix> sums;
    const int64_t* dims = Data<int64_t>(shapes);
    for (int rank : ranks_) {
      tensorflow::TensorShape shape;
      TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(
          {std::exchange(dims, dims + rank), size_t(rank)}, &shape));
      const int64_t count = shape.num_elements();
      TF_RETURN_IF_ERROR(shape.AddDimWithStatus(table.width()));
      Tensor output;
      TF_RETURN_IF_ERROR(AllocateKept(tensorflow::DT_FLOAT, shape, &output));
      context->set_output(sums.size(), output);
      sums.push_back({output.data(), count});
    }
    IntraOpTeam team(context);
    const bool valid = WithIndices(rows, [&](const auto* numbers) {
      return Pool(table, numbers, Data<int32_t>(bags), OptionalScales(scales), rows.NumElements(),
                  {sums, table.width()}, team);
    });
    return valid ? absl::OkStatus() : Refuse("", "a row or bag is out of range or out of order.");
  }

  std::vector<int> ranks_;
};

class SpreadKernel : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    const SliceInputs inputs = SliceInputs::Picked(0, context->num_inputs() - 3);
    Shape row;
    OP_REQUIRES_OK(context, CheckSlices("", inputs, InputShapes(context), &row));
    const Tensor& picks = context->input(inputs.picks());
    const StackedRows rows = Stack(context, 0, inputs.matrices);
    const int64_t count = picks.NumElements();
    Tensor output;
    OP_REQUIRES_OK(context,
                   AllocateKept(tensorflow::DT_FLOAT, Shape({count, rows.width()}), &output));
    context->set_output(0, output);
    IntraOpTeam team(context);
    OP_REQUIRES(
        context,
        Pool(rows, Data<int32_t>(picks), nullptr, OptionalScales(context->input(inputs.scales())),
             count, {{{output.data(), count}}, rows.width()}, team),
        Refuse("", "a pick is outside the ", rows.rows(), " rows."));
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparsePackBags").Device("CPU"), PackBagsKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparsePoolVariable").Device("CPU"), PoolKernel<true>);
REGISTER_KERNEL_BUILDER(Name("TfSparsePool").Device("CPU"), PoolKernel<false>);
REGISTER_KERNEL_BUILDER(Name("TfSparseSpread").Device("CPU"), SpreadKernel);

}  // namespace
}  // namespace tf_sparse
