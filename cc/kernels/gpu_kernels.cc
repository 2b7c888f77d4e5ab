// GPU kernels of the ops. Shapes are checked here, and values by the core's first kernel.

#include <string>
#include <vector>

#include "cc/gpu/gpu.h"
#include "cc/kernels/apply_call.h"
#include "cc/kernels/gpu_kernel.h"
#include "cc/kernels/gpu_queue_work.h"
#include "cc/kernels/pool_call.h"
#include "cc/kernels/score_call.h"
#include "cc/kernels/write_call.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

gpu::Indices IndicesOf(const Tensor& tensor) {
  return WithIndices(tensor, [](const auto* data) { return gpu::Indices(data); });
}

absl::Status AllocateOutput(OpKernelContext* context, int index,
                            const tensorflow::TensorShape& shape) {
  Tensor* output;
  return context->allocate_output(index, shape, &output);
}

// Ids that are on their way through the sort, with their gradient.
struct Slices {
  // The ids must not be empty. Negative `rows` means no upper limit.
  Slices(GpuCall& call, const std::string& table, const Tensor& ids, const gpu::Gradient& gradient,
         int64_t rows)
      : table(table),
        rows(rows),
        gradient(gradient),
        sorted(gpu::Sort(call.queue, IndicesOf(ids), ids.NumElements(), MaxId(rows), gradient)) {
    call.report = sorted.report;
  }

  absl::Status Check(const gpu::Report& report) const {
    if (report.bad_index != gpu::Report::kNone) return BadPick(table, gradient.matrices.rows());
    if (report.bad_position == gpu::Report::kNone) return absl::OkStatus();
    return Refuse(table, BadIdText(report.bad_id(), report.bad_position, rows));
  }

  std::string table;
  int64_t rows;
  gpu::Gradient gradient;
  gpu::SortedIds sorted;
};

gpu::Gradient GradientOf(OpKernelContext* context, const SliceInputs& inputs) {
  if (!inputs.picked) return {GradientMatrices(context, inputs)};
  return {GradientMatrices(context, inputs), Data<int32_t>(context->input(inputs.picks())),
          OptionalScales(context->input(inputs.scales()))};
}

template <GradientForm kForm>
class ApplyKernel : public GpuKernel {
 public:
  explicit ApplyKernel(OpKernelConstruction* context) : GpuKernel(context) {
    OP_REQUIRES_OK(context, ReadApplyAttributes(context, kForm, &inputs_));
  }

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    OpKernelContext* const context = call.context;
    ApplyCall apply;
    TF_RETURN_IF_ERROR(apply.Read(context, inputs_));
    std::optional<Slices> slices;
    if (inputs_.sparse && context->input(inputs_.slices.ids).NumElements() > 0) {
      slices.emplace(call, inputs_.table, context->input(inputs_.slices.ids),
                     GradientOf(context, inputs_.slices), apply.table().rows);
      call.then = [enqueued = *slices](const gpu::Report& report) {
        return enqueued.Check(report);
      };
    }
    if (apply.writes_nothing()) return absl::OkStatus();
    TF_RETURN_IF_ERROR(apply.variables.PrepareToWrite(context, inputs_.sparse, call.Copier()));
    if (slices) {
      gpu::ApplyRows(call.queue, apply.rule(), apply.prologue(), apply.table(), slices->sorted,
                     slices->gradient, inputs_.duplicates);
    } else {
      gpu::ApplyDense(call.queue, apply.rule(), apply.prologue(), apply.table(),
                      Data<float>(context->input(inputs_.slices.values)));
    }
    return absl::OkStatus();
  }

  ApplyInputs inputs_;
};

// Serves ops whose outputs' size is known only once the ids are counted. Calls allocate(distinct),
// and then write(slices) unless there are no ids.
template <class Allocate, class Write>
absl::Status AfterCounting(GpuCall& call, const std::string& table, const Tensor& ids,
                           const gpu::Gradient& gradient, int64_t rows, const Allocate& allocate,
                           const Write& write) {
  if (ids.NumElements() == 0) return allocate(0);
  Slices slices(call, table, ids, gradient, rows);
  gpu::CountDistinct(call.queue, &slices.sorted);
  call.then = [=](const gpu::Report& report) {
    TF_RETURN_IF_ERROR(slices.Check(report));
    TF_RETURN_IF_ERROR(allocate(report.distinct));
    write(slices);
    return absl::OkStatus();
  };
  return absl::OkStatus();
}

template <bool kPicked>
class DeduplicateKernel : public GpuKernel {
 public:
  explicit DeduplicateKernel(OpKernelConstruction* context) : GpuKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
  }

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    OpKernelContext* const context = call.context;
    const int count = context->num_inputs();
    Shape row;
    TF_RETURN_IF_ERROR(CheckDeduplicate(table_, kPicked, count, InputShapes(context), &row));
    const SliceInputs inputs = DeduplicateInputs(kPicked, count);
    return AfterCounting(
        call, table_, context->input(inputs.ids), GradientOf(context, inputs),
        *Data<int64_t>(context->input(count - 1)),
        [=](int64_t distinct) { return AllocateMerged(context, distinct, row, AllocateOutput); },
        [context, &call](const Slices& slices) {
          gpu::WriteMerged(call.queue, slices.sorted, slices.gradient,
                           IndicesOf(*context->mutable_output(0)), Output<int64_t>(context, 2),
                           Output<float>(context, 1));
        });
  }

  std::string table_;
};

class UniqueKernel : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    OpKernelContext* const context = call.context;
    TF_RETURN_IF_ERROR(CheckIds("", context->input(0).shape()));
    return AfterCounting(
        call, "", context->input(0), {}, -1,
        [=](int64_t distinct) { return AllocateUnique(context, distinct, AllocateOutput); },
        [context, &call](const Slices& slices) {
          gpu::WritePlaces(call.queue, slices.sorted, Output<int64_t>(context, 0),
                           Output<int32_t>(context, 1));
        });
  }
};

template <PoolForm kForm>
class PoolKernel : public GpuKernel {
 public:
  explicit PoolKernel(OpKernelConstruction* context) : GpuKernel(context) {
    if (kForm != PoolForm::kSpread) OP_REQUIRES_OK(context, context->GetAttr("ranks", &ranks_));
  }

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    PoolCall pool;
    TF_RETURN_IF_ERROR(pool.Read(call.context, kForm, ranks_, AllocateOutput));
    const int64_t count = pool.rows->NumElements();
    if (count == 0 && pool.sums.rows() == 0) return absl::OkStatus();
    call.report = gpu::Pool(call.queue, pool.table, IndicesOf(*pool.rows), pool.bags, pool.scales,
                            count, pool.sums);
    call.then = [](const gpu::Report& report) {
      return report.bad_index == gpu::Report::kNone ? absl::OkStatus() : PoolCall::OutOfRange();
    };
    return absl::OkStatus();
  }

  std::vector<int> ranks_;
};

class ScoreKernel : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    ScoreCall score;
    TF_RETURN_IF_ERROR(score.Read(call.context, AllocateOutput));
    const int64_t count = score.rows->NumElements();
    if (count == 0) return absl::OkStatus();
    call.report = gpu::Score(call.queue, score.table, IndicesOf(*score.rows), score.queries,
                             score.picks, count, score.scores);
    call.then = [](const gpu::Report& report) {
      return report.bad_index == gpu::Report::kNone ? absl::OkStatus() : ScoreCall::OutOfRange();
    };
    return absl::OkStatus();
  }
};

class WriteRowsKernel : public GpuKernel {
 public:
  using GpuKernel::GpuKernel;

 private:
  absl::Status Enqueue(GpuCall& call) const override {
    return WithRowWrite(call.context, call.Copier(),
                        [&](const RowWrite& write) { gpu::WriteRows(call.queue, write); });
  }
};

class CudaProblemKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(OpKernelContext* context) const override {
    const GpuCall call(context);
    context->set_output(0, Tensor(call.queue.ok() ? gpu::DeviceProblem() : call.queue.error()));
    return absl::OkStatus();
  }
};

[[maybe_unused]] const GpuWork::Maker serves_dynamic_tables = GpuWork::make = GpuQueueWork::Make;

// The stand-in GPU's copies of these kernels are registered with a higher priority.
#ifndef TF_SPARSE_GPU_PRIORITY
#define TF_SPARSE_GPU_PRIORITY 0
#endif
#define TF_SPARSE_ON_GPU Device("GPU").Priority(TF_SPARSE_GPU_PRIORITY)
#define TF_SPARSE_APPLY_ON_GPU            \
  TF_SPARSE_ON_GPU.HostMemory("variable") \
      .HostMemory("states")               \
      .HostMemory("learning_rate")        \
      .HostMemory("gradient_scale")       \
      .HostMemory("weight_decay")         \
      .HostMemory("l2")                   \
      .HostMemory("hyperparameters")      \
      .HostMemory("rounding")

REGISTER_KERNEL_BUILDER(Name("TfSparseApplyRows").TF_SPARSE_APPLY_ON_GPU,
                        ApplyKernel<GradientForm::kRows>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplySpread").TF_SPARSE_APPLY_ON_GPU,
                        ApplyKernel<GradientForm::kPicked>);
REGISTER_KERNEL_BUILDER(Name("TfSparseApplyDense").TF_SPARSE_APPLY_ON_GPU,
                        ApplyKernel<GradientForm::kDense>);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicate").TF_SPARSE_ON_GPU.HostMemory("rows"),
                        DeduplicateKernel<false>);
REGISTER_KERNEL_BUILDER(Name("TfSparseDeduplicateSpread").TF_SPARSE_ON_GPU.HostMemory("rows"),
                        DeduplicateKernel<true>);
REGISTER_KERNEL_BUILDER(Name("TfSparseUnique").TF_SPARSE_ON_GPU, UniqueKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparsePoolVariable")
                            .TF_SPARSE_ON_GPU.HostMemory("variable")
                            .HostMemory("others")
                            .HostMemory("shapes"),
                        PoolKernel<PoolForm::kBags>);
REGISTER_KERNEL_BUILDER(Name("TfSparsePool").TF_SPARSE_ON_GPU.HostMemory("shapes"),
                        PoolKernel<PoolForm::kBags>);
REGISTER_KERNEL_BUILDER(Name("TfSparseSpread").TF_SPARSE_ON_GPU, PoolKernel<PoolForm::kSpread>);
REGISTER_KERNEL_BUILDER(
    Name("TfSparseScoreVariable").TF_SPARSE_ON_GPU.HostMemory("variable").HostMemory("others"),
    ScoreKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseScore").TF_SPARSE_ON_GPU, ScoreKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseWriteRows").TF_SPARSE_ON_GPU.HostMemory("variable"),
                        WriteRowsKernel);
REGISTER_KERNEL_BUILDER(Name("TfSparseCudaProblem").TF_SPARSE_ON_GPU.HostMemory("problem"),
                        CudaProblemKernel);

}  // namespace
}  // namespace tf_sparse
