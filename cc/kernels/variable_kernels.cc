// CPU kernels of the ops on resource variables. Each locks, checks everything, and only then
// writes.

#include <string>
#include <vector>

#include "cc/cpu/apply.h"
#include "cc/cpu/huge_pages.h"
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

template <bool kSparse>
class ApplyKernel : public OpKernel {
 public:
  explicit ApplyKernel(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, ReadApplyAttributes(context, kSparse, &inputs_));
    if (kSparse) {
      std::string duplicates;
      OP_REQUIRES_OK(context, context->GetAttr("duplicates", &duplicates));
      duplicates_ = duplicates == "mean" ? Duplicates::kMean : Duplicates::kSum;
    }
  }

  void Compute(OpKernelContext* context) override {
    LockedVariables variables;
    OP_REQUIRES_OK(context, variables.Lock(context, 1 + inputs_.states, inputs_.table));
    const auto input_shape = [&](int i) { return Shape(context->input(i).shape()); };
    OP_REQUIRES_OK(context, CheckApply(inputs_, variables.Specs(), input_shape));

    IntraOpTeam team(context);
    SortedIds ids;
    if (kSparse) {
      OP_REQUIRES_OK(context, SortIds(inputs_.table, context->input(inputs_.ids()),
                                      variables.tensor(0).dim_size(0), team, &ids));
    }
    const Tensor& gradient = context->input(inputs_.gradient());
    if (gradient.NumElements() == 0) return;
    OP_REQUIRES_OK(context, variables.PrepareToWrite(context, kSparse));

    std::vector<double> scalars(inputs_.scalars());
    for (int i = 0; i < inputs_.scalars(); ++i) {
      scalars[i] = context->input(inputs_.first_scalar() + i).unaligned_flat<double>()(0);
    }
    const double learning_rate = scalars[0];
    const Prologue prologue = Prologue::Make(learning_rate, scalars[1], scalars[2], scalars[3]);
    const AnyRule rule =
        inputs_.rule.make(learning_rate, scalars.data() + ApplyInputs::kFixedScalars);
    const float* values = gradient.unaligned_flat<float>().data();
    if (kSparse) {
      ApplyRows(rule, prologue, View(variables), ids, values, duplicates_, team);
    } else {
      ApplyDense(rule, prologue, View(variables), values, team);
    }
  }

 private:
  TableView View(LockedVariables& variables) const {
    Tensor& weights = variables.tensor(0);
    TableView table;
    table.rows = weights.dims() == 0 ? 1 : weights.dim_size(0);
    table.width = weights.dims() == 0 ? 1 : RowWidth(weights);
    table.weights = weights.unaligned_flat<float>().data();
    for (int s = 0; s < inputs_.rule.slots; ++s) {
      table.slots[s] = variables.tensor(1 + s).unaligned_flat<float>().data();
    }
    if (inputs_.rule.counts_rows) {
      table.row_counts = variables.tensor(inputs_.states).unaligned_flat<int64_t>().data();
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
                        ApplyKernel<true>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplyDense").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<false>);
REGISTER_KERNEL_BUILDER(Name("TfSparseUseHugePages").Device("CPU"), UseHugePagesKernel);

}  // namespace
}  // namespace tf_sparse
