// A GpuWork in the GPU core. Only gpu_kernels.cc includes this.
#ifndef TF_SPARSE_CC_KERNELS_GPU_QUEUE_WORK_H_
#define TF_SPARSE_CC_KERNELS_GPU_QUEUE_WORK_H_

#include <memory>

#include "cc/gpu/keys.h"
#include "cc/kernels/gpu_kernel.h"
#include "cc/kernels/gpu_work.h"

namespace tf_sparse {

class GpuQueueWork : public GpuWork {
 public:
  static std::unique_ptr<GpuWork> Make(tensorflow::OpKernelContext* context) {
    return std::make_unique<GpuQueueWork>(context);
  }

  explicit GpuQueueWork(tensorflow::OpKernelContext* context)
      : call_(std::make_shared<GpuCall>(context)) {}

  // The allocator of pinned memory knows no stream, so it gets its blocks back only after the work.
  ~GpuQueueWork() override {
    if (!has_staged_) return;
    Guarded([&] {
      WaiterFor(call_->queue.device()).Schedule([call = call_, wait = call_->queue.Mark()] {
        call->queue.Activate();
        wait();
      });
      return absl::OkStatus();
    }).IgnoreError();
  }

  absl::Status status() const override { return call_->status(); }

  Staging Stage(size_t bytes) override {
    has_staged_ = true;
    char* const on_host = static_cast<char*>(call_->Allocate(bytes, true));
    return {on_host, call_->queue.Allocate<char>(bytes)};
  }

  void Copy(void* to, const void* from, size_t bytes) override {
    call_->queue.Copy(to, from, bytes);
  }
  void Enqueue(const RowRead& read) override { gpu::Enqueue(call_->queue, read); }
  void Enqueue(const RowStart& start) override { gpu::Enqueue(call_->queue, start); }
  void Enqueue(const StateRefresh& refresh) override { gpu::Enqueue(call_->queue, refresh); }

 private:
  const std::shared_ptr<GpuCall> call_;
  bool has_staged_ = false;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_GPU_QUEUE_WORK_H_
