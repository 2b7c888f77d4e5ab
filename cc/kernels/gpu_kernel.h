// Hands TensorFlow's stream and allocator to the GPU core, and waits for its report.
#ifndef TF_SPARSE_CC_KERNELS_GPU_KERNEL_H_
#define TF_SPARSE_CC_KERNELS_GPU_KERNEL_H_

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "cc/gpu/queue.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/tensors.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/env.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/stream_executor/stream.h"
#include "xla/stream_executor/stream_executor.h"

namespace tf_sparse {

// One call's queue, and the scratch that it has taken.
class GpuCall {
 public:
  explicit GpuCall(tensorflow::OpKernelContext* context)
      : GpuCall(context,
                context->op_device_context() ? context->op_device_context()->stream() : nullptr) {}

  absl::Status status() const {
    if (!allocations_.ok() || queue.ok()) return allocations_;
    return absl::InternalError("tf_sparse's CUDA kernel failed: " + queue.error());
  }

  void* Allocate(size_t bytes, bool on_host) {
    tensorflow::AllocatorAttributes attributes;
    attributes.set_on_host(on_host);
    attributes.set_gpu_compatible(on_host);  // pinned, so that a copy into it does not block
    tensorflow::Tensor& tensor = scratch_.emplace_back();
    allocations_.Update(context->allocate_temp(tensorflow::DT_INT8, {static_cast<int64_t>(bytes)},
                                               &tensor, attributes));
    if (!allocations_.ok()) queue.Fail("out of memory");
    return allocations_.ok() ? tensor.data() : nullptr;
  }

  // Returns the `copy` function that LockedVariables::PrepareToWrite takes.
  auto Copier() {
    return [this](void* to, const void* from, size_t bytes) {
      queue.Copy(to, from, bytes);
      return status();
    };
  }

  tensorflow::OpKernelContext* const context;
  gpu::Queue queue;
  // If set, `then` is called with the report once the work is done, and may enqueue more.
  const gpu::Report* report = nullptr;
  std::function<absl::Status(const gpu::Report&)> then;

 private:
  // There is no stream on the stand-in GPU of the tests.
  GpuCall(tensorflow::OpKernelContext* context, stream_executor::Stream* stream)
      : context(context),
        queue(stream ? stream->parent()->device_ordinal() : 0,
              stream ? stream->platform_specific_handle().stream : nullptr,
              [this](size_t bytes) { return Allocate(bytes, false); }) {
    queue.Activate();
  }

  std::vector<tensorflow::Tensor> scratch_;
  absl::Status allocations_;
};

// The thread that waits for a GPU. If GPUs shared one, a collective could hold up its partner.
inline tensorflow::thread::ThreadPool& WaiterFor(int device) {
  static std::mutex mutex;
  static auto* const waiters = new std::map<int, tensorflow::thread::ThreadPool>;
  const std::lock_guard lock(mutex);
  return waiters->try_emplace(device, tensorflow::Env::Default(), "tf_sparse_gpu", 1).first->second;
}

// The base of the kernels that enqueue work. It is asynchronous, so that no thread of the executor
// and no variable's lock waits for the GPU.
class GpuKernel : public tensorflow::AsyncOpKernel {
 public:
  explicit GpuKernel(tensorflow::OpKernelConstruction* context) : AsyncOpKernel(context) {
    if (context->HasAttr("checked"))
      OP_REQUIRES_OK(context, context->GetAttr("checked", &checked_));
  }

  void ComputeAsync(tensorflow::OpKernelContext* context, DoneCallback done) final {
    std::shared_ptr<GpuCall> call;
    bool handed_over = false;
    const absl::Status status = Guarded([&] {
      call = std::make_shared<GpuCall>(context);
      TF_RETURN_IF_ERROR(Enqueue(*call));
      if (call->report != nullptr && !checked_) {
        FinishAfterReport(context, std::move(call), done);
        handed_over = true;
      }
      return absl::OkStatus();
    });
    if (!handed_over) Finish(context, std::move(call), status, done);
  }

 private:
  virtual absl::Status Enqueue(GpuCall& call) const = 0;

  static void FinishAfterReport(tensorflow::OpKernelContext* context, std::shared_ptr<GpuCall> call,
                                const DoneCallback& done) {
    auto* const report = static_cast<gpu::Report*>(call->Allocate(sizeof(gpu::Report), true));
    call->queue.Copy(report, call->report, sizeof(gpu::Report));
    const std::function<void()> wait = call->queue.Mark();
    tensorflow::thread::ThreadPool& waiter = WaiterFor(call->queue.device());
    waiter.Schedule([context, call = std::move(call), report, wait, done]() mutable {
      const absl::Status status = Guarded([&] {
        call->queue.Activate();
        wait();
        return call->queue.ok() ? call->then(*report) : absl::OkStatus();
      });
      Finish(context, std::move(call), status, done);
    });
  }

  // Scratch may be freed before its work is done: the allocator serves one stream.
  static void Finish(tensorflow::OpKernelContext* context, std::shared_ptr<GpuCall> call,
                     absl::Status status, const DoneCallback& done) {
    if (call) status.Update(call->status());
    if (!status.ok()) context->SetStatus(status);
    call.reset();
    done();
  }

  bool checked_ = false;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_GPU_KERNEL_H_
