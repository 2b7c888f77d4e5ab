// The way from the kernels of dynamic tables, which every build has, to the CUDA code, if any.
#ifndef TF_SPARSE_CC_KERNELS_GPU_WORK_H_
#define TF_SPARSE_CC_KERNELS_GPU_WORK_H_

#include <memory>

#include "cc/core/key_rows.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {

// One op's work on TensorFlow's stream. Nothing here waits for the GPU.
class GpuWork {
 public:
  // Pinned memory, and as much on the GPU. Both outlive the work.
  struct Staging {
    char *on_host, *on_gpu;
  };

  using Maker = std::unique_ptr<GpuWork> (*)(tensorflow::OpKernelContext*);
  // Null without CUDA. It is exported for the stand-in GPU of the tests, which sets its own.
  __attribute__((visibility("default"))) static Maker make;

  virtual ~GpuWork() = default;

  // After the first failure nothing more is enqueued, and Stage gives null.
  virtual absl::Status status() const = 0;

  virtual Staging Stage(size_t bytes) = 0;
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  virtual void Enqueue(const RowRead& read) = 0;
  virtual void Enqueue(const RowStart& start) = 0;
  virtual void Enqueue(const StateRefresh& refresh) = 0;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_GPU_WORK_H_
