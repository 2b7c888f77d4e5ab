#include <string>

#include "cc/cpu/deduplicate.h"
#include "cc/kernels/gradient_input.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/launch.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::Tensor;

template <bool kPicked>
class DeduplicateKernel : public GuardedKernel {
 public:
  explicit DeduplicateKernel(tensorflow::OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
  }

  absl::Status Run(tensorflow::OpKernelContext* context) const override {
    const int count = context->num_inputs();
    Shape row;
    TF_RETURN_IF_ERROR(CheckDeduplicate(table_, kPicked, count, InputShapes(context), &row));
    IntraOpTeam team(context);
    GradientInput slices;
    TF_RETURN_IF_ERROR(slices.Read(context, table_, DeduplicateInputs(kPicked, count),
                                   *Data<int64_t>(context->input(count - 1)), team));

    const Deduplicator deduplicator(slices.ids, slices.gradient->rows.width());
    TF_RETURN_IF_ERROR(AllocateMerged(context, deduplicator.distinct(), row, AllocateKeptOutput));
    const auto write = [&](auto* ids) {
      deduplicator.Write(*slices.gradient, ids, Output<int64_t>(context, 2),
                         Output<float>(context, 1), team);
    };
    if (output_type(0) == tensorflow::DT_INT32) {
      write(Output<int32_t>(context, 0));
    } else {
      write(Output<int64_t>(context, 0));
    }
    return absl::OkStatus();
  }

 private:
  std::string table_;
};

class UniqueKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(tensorflow::OpKernelContext* context) const override {
    const Tensor& ids = context->input(0);
    TF_RETURN_IF_ERROR(CheckIds("", ids.shape()));
    IntraOpTeam team(context);
    SortedIds sorted;
    const int64_t* const data = Data<int64_t>(ids);
    const int64_t bad = sorted.Sort(data, ids.NumElements(), INT64_MAX, team);
    if (bad >= 0) return Refuse("", BadIdText(data[bad], bad, -1));
    const Deduplicator deduplicator(sorted, 1);
    TF_RETURN_IF_ERROR(AllocateUnique(context, deduplicator.distinct(), AllocateKeptOutput));
    deduplicator.WritePlaces(Output<int64_t>(context, 0), Output<int32_t>(context, 1), team);
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparseUnique").Device("CPU"), UniqueKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicate").Device("CPU").TypeConstraint<float>("T"),
                        DeduplicateKernel<false>);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicateSpread").Device("CPU"), DeduplicateKernel<true>);

}  // namespace
}  // namespace tf_sparse
