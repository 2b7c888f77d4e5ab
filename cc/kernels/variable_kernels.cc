// CPU kernels of the ops on resource variables. Each locks, checks everything, and only then
// writes.

#include <cstring>
#include <vector>

#include "cc/cpu/apply.h"
#include "cc/cpu/huge_pages.h"
#include "cc/kernels/apply_call.h"
#include "cc/kernels/gradient_input.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/launch.h"
#include "cc/kernels/locked_variables.h"
#include "cc/kernels/traffic_kernels.h"
#include "cc/kernels/turn_kernels.h"
#include "cc/kernels/write_call.h"
#include "cc/ops/shapes.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

template <bool kSparse>
absl::Status Copy(void* to, const void* from, size_t bytes) {
  if (kSparse) UseHugePages(to, bytes);
  std::memcpy(to, from, bytes);
  return absl::OkStatus();
}

template <GradientForm kForm>
class ApplyKernel : public GuardedKernel {
  static constexpr bool kSparse = kForm != GradientForm::kDense;

 public:
  explicit ApplyKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, ReadApplyAttributes(context, kForm, &inputs_));
    OP_REQUIRES_OK(context, context->GetAttr("counted_rows", &counted_rows_));
  }

  absl::Status Run(OpKernelContext* context) const override {
    ApplyCall call;
    TF_RETURN_IF_ERROR(call.Read(context, inputs_));
    IntraOpTeam team(context);
    GradientInput slices;
    if (kSparse) {
      TF_RETURN_IF_ERROR(
          slices.Read(context, inputs_.table, inputs_.slices, call.table().rows, team));
    }
    CountTraffic(call.variables.variable(0), call.table().rows, counted_rows_,
                 kSparse ? &slices.ids : nullptr);
    if (call.writes_nothing()) return absl::OkStatus();
    TF_RETURN_IF_ERROR(call.variables.PrepareToWrite(context, kSparse, Copy<kSparse>));
    if (kSparse) {
      ApplyRows(call.rule(), call.prologue(), call.table(), slices.ids, *slices.gradient,
                inputs_.duplicates, team);
    } else {
      ApplyDense(call.rule(), call.prologue(), call.table(),
                 Data<float>(context->input(inputs_.slices.values)), team);
    }
    return absl::OkStatus();
  }

 private:
  ApplyInputs inputs_;
  std::vector<int64_t> counted_rows_;
};

// Lets a graph that was traced for a GPU write rows on a CPU. Other graphs use the stock op.
class WriteRowsKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(OpKernelContext* context) const override {
    return WithRowWrite(context, Copy<true>, [](const RowWrite& write) {
      const int64_t row_bytes = write.width * write.element_bytes;
      const int64_t run = write.repeats ? write.element_bytes : row_bytes;
      for (int64_t i = 0; i < write.count; ++i) {
        if (write.ids[i] < 0 || write.ids[i] >= write.rows) continue;
        char* const row = static_cast<char*>(write.array) + write.ids[i] * row_bytes;
        const char* const from =
            static_cast<const char*>(write.values) + (write.repeats ? 0 : i * run);
        for (int64_t at = 0; at < row_bytes; at += run) std::memcpy(row + at, from, run);
      }
    });
  }
};

class UseHugePagesKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(OpKernelContext* context) const override {
    LockedVariables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, 1, ""));
    Tensor& tensor = variables.tensor(0);
    if (tensorflow::DataTypeCanUseMemcpy(tensor.dtype())) {
      UseHugePages(tensor.data(), tensor.TotalBytes());
    }
    return absl::OkStatus();
  }
};

REGISTER_KERNEL_BUILDER(Name("TfSparseApplyRows").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kRows>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplySpread").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kPicked>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplyDense").Device("CPU").TypeConstraint<float>("T"),
                        ApplyKernel<GradientForm::kDense>);
REGISTER_KERNEL_BUILDER(Name("TfSparseWriteRows").Device("CPU"), WriteRowsKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseUseHugePages").Device("CPU"), UseHugePagesKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseTakeTurn").Device("CPU"), TakeTurnKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseEndTurn").Device("CPU"), EndTurnKernel);
TF_SPARSE_KERNEL("TfSparseWatchTraffic", PlainKernel<WatchTraffic>);
TF_SPARSE_KERNEL("TfSparseReadTraffic", PlainKernel<ReadTraffic>);

}  // namespace
}  // namespace tf_sparse
