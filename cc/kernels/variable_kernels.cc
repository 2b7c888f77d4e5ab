// CPU kernels of the ops on resource variables. Each locks, checks everything, and only then
// writes.

#include <string>
#include <vector>

#include "cc/cpu/apply.h"
#include "cc/cpu/huge_pages.h"
#include "cc/kernels/gradient_input.h"
#include "cc/kernels/launch.h"
#include "cc/kernels/locked_variables.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernel;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

template <GradientForm kForm>
class ApplyKernel : public OpKernel {
  static constexpr bool kSparse = kForm != GradientForm::kDense;

 public:
  explicit ApplyKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, ReadApplyAttributes(context, kForm, &inputs_));
    if (kSparse) {
      std::string duplicates;
      OP_REQUIRES_OK(context, context->GetAttr("duplicates", &duplicates));
      duplicates_ = duplicates == "mean" ? Duplicates::kMean : Duplicates::kSum;
    }
  }

  void Compute(OpKernelContext* context) override {
    LockedVariables variables;
    OP_REQUIRES_OK(context, variables.Lock(context, 1 + inputs_.states, inputs_.table));
    OP_REQUIRES_OK(context, CheckApply(inputs_, variables.Specs(), InputShapes(context)));

    IntraOpTeam team(context);
    GradientInput slices;
    if (kSparse) {
      OP_REQUIRES_OK(context, slices.Read(context, inputs_.table, inputs_.slices,
                                          variables.tensor(0).dim_size(0), team));
    }
    if (variables.tensor(0).NumElements() == 0 || (kSparse && slices.ids.size() == 0)) return;
    OP_REQUIRES_OK(context, variables.PrepareToWrite(context, kSparse));

    std::vector<double> scalars(inputs_.scalars());
    for (int i = 0; i < inputs_.scalars(); ++i) {
      scalars[i] = context->input(inputs_.first_scalar() + i).unaligned_flat<double>()(0);
    }
    const double learning_rate = scalars[0];
    const Prologue prologue = Prologue::Make(learning_rate, scalars[1], scalars[2], scalars[3]);
    const AnyRule rule =
        inputs_.rule.make(learning_rate, scalars.data() + ApplyInputs::kFixedScalars);
    const TableView table = View(context, variables);
    if (kSparse) {
      ApplyRows(rule, prologue, table, slices.ids, *slices.gradient, duplicates_, team);
    } else {
      ApplyDense(rule, prologue, table, Data<float>(context->input(inputs_.slices.values)), team);
    }
  }

 private:
  TableView View(OpKernelContext* context, LockedVariables& variables) const {
    Tensor& weights = variables.tensor(0);
    TableView table;
    table.rows = weights.dims() == 0 ? 1 : weights.dim_size(0);
    table.width = weights.dims() == 0 ? 1 : RowWidth(weights);
    table.weights = weights.data();
    table.storage = *StorageOf(weights.dtype());
    for (int s = 0; s < inputs_.rule.slots; ++s) {
      table.slots[s] = variables.tensor(1 + s).unaligned_flat<float>().data();
    }
    if (inputs_.rule.row_state != RowState::kNone) {
      table.row_states = variables.tensor(inputs_.states).data();
    }
    if (inputs_.rounds > 0) {
      const int64_t* const key = Data<int64_t>(context->input(inputs_.rounding()));
      table.noise = RoundingNoise::Make(key[0], key[1], key[2], key[3]);
    }
    return table;
  }

  ApplyInputs inputs_;
  Duplicates duplicates_ = Duplicates::kSum;
};

class UseHugePagesKernel : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    LockedVariables variables;
    OP_REQUIRES_OK(context, variables.Lock(context, 1, ""));
    Tensor& tensor = variables.tensor(0);
    if (tensorflow::DataTypeCanUseMemcpy(tensor.dtype())) {
      UseHugePages(tensor.data(), tensor.TotalBytes());
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparseApplyRows").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kRows>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplySpread").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kPicked>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplyDense").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kDense>);
REGISTER_KERNEL_BUILDER(Name("TfSparseUseHugePages").Device("CPU"), UseHugePagesKernel);

}  // namespace
}  // namespace tf_sparse
