// Turns exceptions into statuses. One that reached TensorFlow's executor would end the process.
#ifndef TF_SPARSE_CC_KERNELS_GUARDED_H_
#define TF_SPARSE_CC_KERNELS_GUARDED_H_

#include <exception>
#include <new>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {

// Returns the status that `work` returns, or one for what it throws.
template <class Work>
absl::Status Guarded(const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("tf_sparse ran out of host memory. Use a smaller batch.");
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("tf_sparse failed: ", error.what()));
  }
}

// The base of every kernel that does its work before it returns.
class GuardedKernel : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tensorflow::OpKernelContext* context) final {
    OP_REQUIRES_OK(context, Guarded([&] { return Run(context); }));
  }

 private:
  virtual absl::Status Run(tensorflow::OpKernelContext* context) const = 0;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_GUARDED_H_
