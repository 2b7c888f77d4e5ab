#include <string>

#include "cc/cpu/deduplicate.h"
#include "cc/kernels/gradient_input.h"
#include "cc/kernels/launch.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::Tensor;

template <bool kPicked>
class DeduplicateKernel : public tensorflow::OpKernel {
 public:
  explicit DeduplicateKernel(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
  }

  void Compute(tensorflow::OpKernelContext* context) override {
    const int count = context->num_inputs();
    Shape row;
    OP_REQUIRES_OK(context, CheckDeduplicate(table_, kPicked, count, InputShapes(context), &row));
    IntraOpTeam team(context);
    GradientInput slices;
    OP_REQUIRES_OK(context, slices.Read(context, table_, DeduplicateInputs(kPicked, count),
                                        *Data<int64_t>(context->input(count - 1)), team));

    const Deduplicator deduplicator(slices.ids, slices.gradient->rows.width());
    const Shape distinct({deduplicator.distinct()});
    Tensor outputs[3];
    for (int i = 0; i < 3; ++i) {
      const Shape shape = i == 1 ? distinct.Concatenate(row) : distinct;
      OP_REQUIRES_OK(context, AllocateKept(output_type(i), shape, &outputs[i]));
      context->set_output(i, outputs[i]);
    }
    const auto write = [&](auto* ids) {
      deduplicator.Write(*slices.gradient, ids, Data<int64_t>(outputs[2]), Data<float>(outputs[1]),
                         team);
    };
    if (output_type(0) == tensorflow::DT_INT32) {
      write(Data<int32_t>(outputs[0]));
    } else {
      write(Data<int64_t>(outputs[0]));
    }
  }

 private:
  std::string table_;
};

class UniqueKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tensorflow::OpKernelContext* context) override {
    const Tensor& ids = context->input(0);
    OP_REQUIRES_OK(context, CheckIds("", ids.shape()));
    IntraOpTeam team(context);
    SortedIds sorted;
    const int64_t* const data = Data<int64_t>(ids);
    const int64_t bad = sorted.Sort(data, ids.NumElements(), INT64_MAX, team);
    OP_REQUIRES(context, bad < 0, Refuse("", BadIdText(data[bad], bad, -1)));
    const Deduplicator deduplicator(sorted, 1);
    Tensor distinct, places;
    OP_REQUIRES_OK(context, AllocateKept(ids.dtype(), Shape({deduplicator.distinct()}), &distinct));
    OP_REQUIRES_OK(context, AllocateKept(tensorflow::DT_INT32, ids.shape(), &places));
    deduplicator.WritePlaces(Data<int64_t>(distinct), Data<int32_t>(places), team);
    context->set_output(0, distinct);
    context->set_output(1, places);
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparseUnique").Device("CPU"), UniqueKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicate").Device("CPU").TypeConstraint<float>("T"),
                        DeduplicateKernel<false>);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicateSpread").Device("CPU"), DeduplicateKernel<true>);

}  // namespace
}  // namespace tf_sparse
