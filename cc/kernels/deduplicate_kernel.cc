#include <string>

#include "cc/cpu/deduplicate.h"
#include "cc/kernels/launch.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::Tensor;

class DeduplicateKernel : public tensorflow::OpKernel {
 public:
  explicit DeduplicateKernel(tensorflow::OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
  }

  void Compute(tensorflow::OpKernelContext* context) override {
    const Tensor &ids = context->input(0), &values = context->input(1), &rows = context->input(2);
    OP_REQUIRES_OK(context, CheckDeduplicate(table_, ids.shape(), values.shape(), rows.shape()));
    IntraOpTeam team(context);
    SortedIds sorted;
    OP_REQUIRES_OK(context, SortIds(table_, ids, rows.unaligned_flat<int64_t>()(0), team, &sorted));

    const Deduplicator deduplicator(sorted, RowWidth(values));
    tensorflow::TensorShape sums_shape = values.shape();
    sums_shape.set_dim(0, deduplicator.distinct());
    Tensor *distinct_ids, *sums, *counts;
    OP_REQUIRES_OK(context, context->allocate_output(0, {deduplicator.distinct()}, &distinct_ids));
    OP_REQUIRES_OK(context, context->allocate_output(1, sums_shape, &sums));
    OP_REQUIRES_OK(context, context->allocate_output(2, {deduplicator.distinct()}, &counts));
    const auto write = [&](auto* out_ids) {
      deduplicator.Write(values.unaligned_flat<float>().data(), out_ids,
                         counts->flat<int64_t>().data(), sums->flat<float>().data(), team);
    };
    if (ids.dtype() == tensorflow::DT_INT32) {
      write(distinct_ids->flat<int32_t>().data());
    } else {
      write(distinct_ids->flat<int64_t>().data());
    }
  }

 private:
  std::string table_;
};

REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicate").Device("CPU").TypeConstraint<float>("T"),
                        DeduplicateKernel);

}  // namespace
}  // namespace tf_sparse
