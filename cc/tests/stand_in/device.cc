// Two devices of type GPU, in host memory. Load this before TensorFlow's runtime starts.
//
// TensorFlow places ops, finds their kernels, assigns memory types and copies tensors as it would
// with cards. Our kernels run their grids on the host. A stock kernel would need CUDA, so the CPU's
// kernel of the same node does its work. There are no streams, no NCCL and no XLA.

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cc/gpu/grid.h"
#include "cc/tests/gpu/host_runtime.h"
#include "cc/tests/stand_in/accounts.h"
#include "cc/tests/stand_in/inspection.h"
#include "tensorflow/core/common_runtime/copy_tensor.h"
#include "tensorflow/core/common_runtime/local_device.h"
#include "tensorflow/core/framework/device_factory.h"
#include "tensorflow/core/framework/node_properties.h"
#include "tensorflow/core/public/session_options.h"
#include "tensorflow/core/public/version.h"

namespace tf_sparse::stand_in {
namespace {

using tensorflow::AllocatorAttributes;
using tensorflow::OpKernel;
using tensorflow::OpKernelContext;
using tensorflow::StatusCallback;
using tensorflow::Tensor;

// An empty `way` is within one device.
void Copy(const Tensor* from, Tensor* to, const std::string& way, absl::string_view cause,
          const StatusCallback& done) {
  if (from->TotalBytes() > 0) {
    if (to->data() == nullptr) return done(absl::ResourceExhaustedError("The stand-in is full."));
    std::memcpy(to->data(), from->data(), from->TotalBytes());
    if (!way.empty()) Counters::Get().Copied(way, from->TotalBytes(), std::string(cause));
  }
  done(absl::OkStatus());
}

class Bus : public tensorflow::DeviceContext {
  void CopyCPUTensorToDevice(const Tensor* from, tensorflow::Device*, Tensor* to,
                             StatusCallback done, bool) const override {
    Copy(from, to, "to device", "a tensor", done);
  }
  void CopyDeviceTensorToCPU(const Tensor* from, absl::string_view name, tensorflow::Device*,
                             Tensor* to, StatusCallback done) override {
    Copy(from, to, "to host", name, done);
  }
  void CopyTensorInSameDevice(const Tensor* from, tensorflow::Device*, Tensor* to,
                              StatusCallback done) const override {
    Copy(from, to, "", "", done);
  }
};

// Such kernels only move tensors or run other kernels, and need no CUDA.
bool RunsAsItIs(const std::string& op) {
  if (tensorflow::OpRegistry::Global()->LookUp(op) == nullptr) return true;  // a function
  if (op[0] == '_') return !absl::StartsWith(op, "_Fused");
  for (const char* part :
       {"Call", "Case", "Const", "Dataset", "Enter", "Exit", "Identity", "If", "Iteration",
        "Iterator", "LoopCond", "Merge", "NoOp", "Optional", "Switch", "VarHandle", "While"}) {
    if (absl::StrContains(op, part)) return true;
  }
  return false;
}

class Gpu : public tensorflow::LocalDevice {
 public:
  Gpu(const tensorflow::SessionOptions& options, const std::string& prefix, int number)
      : LocalDevice(options,
                    BuildDeviceAttributes(absl::StrCat(prefix, "/device:GPU:", number),
                                          tensorflow::DeviceType("GPU"),
                                          tensorflow::Bytes(Memory::kBytes), {}, "a stand-in")),
        number_(number) {
    info_.default_context = bus_.get();
    info_.gpu_id = number;
    set_tensorflow_accelerator_device_info(&info_);
  }

  absl::Status Sync() override { return absl::OkStatus(); }

  tensorflow::Allocator* GetAllocator(AllocatorAttributes attributes) override {
    if (!attributes.on_host()) return &Memory::Of(number_);
    return attributes.gpu_compatible() ? &Memory::Pinned() : tensorflow::cpu_allocator();
  }

  absl::Status TryGetDeviceContext(tensorflow::DeviceContext** context) override {
    *context = bus_.GetNewRef().release();
    return absl::OkStatus();
  }

  absl::Status MakeTensorFromProto(const tensorflow::TensorProto& proto,
                                   const AllocatorAttributes attributes, Tensor* tensor) override {
    if (tensor->FromProto(GetAllocator(attributes), proto)) return absl::OkStatus();
    return absl::InvalidArgumentError("The stand-in GPU cannot parse a constant.");
  }

  void CopyTensorInSameDevice(const Tensor* from, Tensor* to, const tensorflow::DeviceContext*,
                              StatusCallback done) override {
    Copy(from, to, "", "", done);
  }

  void Compute(OpKernel* kernel, OpKernelContext* context) override {
    if (OpKernel* const worker = WorkerFor(kernel, context)) worker->Compute(context);
  }

  void ComputeAsync(tensorflow::AsyncOpKernel* kernel, OpKernelContext* context,
                    tensorflow::AsyncOpKernel::DoneCallback done) override {
    OpKernel* const worker = WorkerFor(kernel, context);
    if (worker && worker->AsAsync()) return worker->AsAsync()->ComputeAsync(context, done);
    if (worker) worker->Compute(context);
    done();
  }

 private:
  // Returns null after setting the context's status.
  OpKernel* WorkerFor(OpKernel* kernel, OpKernelContext* context) {
    const std::string& op = kernel->type_string();
    if (absl::StartsWith(op, "TfSparse")) {
      Counters::Get().Add("op " + op);
      InspectMemory(number_, *kernel, context);
      return kernel;
    }
    if (RunsAsItIs(op)) return kernel;
    InspectStockOp(*kernel, context);
    const std::lock_guard lock(mutex_);
    std::unique_ptr<OpKernel>& worker = cpu_kernels_[kernel->def().SerializeAsString()];
    if (!worker) {
      if (const absl::Status made = MakeCpuKernel(*kernel, context, &worker); !made.ok()) {
        context->SetStatus(made);
      }
    }
    return worker.get();
  }

  absl::Status MakeCpuKernel(const OpKernel& kernel, OpKernelContext* context,
                             std::unique_ptr<OpKernel>* made) {
    std::shared_ptr<const tensorflow::NodeProperties> node;
    TF_RETURN_IF_ERROR(tensorflow::NodeProperties::CreateFromNodeDef(
        kernel.def(), tensorflow::OpRegistry::Global(), &node));
    OpKernel* created;
    TF_RETURN_IF_ERROR(CreateOpKernel(tensorflow::DeviceType("CPU"), this, &Memory::Of(number_),
                                      context->function_library(), resource_manager(), node,
                                      TF_GRAPH_DEF_VERSION, &created));
    made->reset(created);
    return absl::OkStatus();
  }

  const int number_;
  const tensorflow::core::RefCountPtr<Bus> bus_{new Bus};
  AcceleratorDeviceInfo info_;
  std::mutex mutex_;
  std::map<std::string, std::unique_ptr<OpKernel>> cpu_kernels_;
};

class Factory : public tensorflow::DeviceFactory {
  absl::Status ListPhysicalDevices(std::vector<std::string>* names) override {
    for (int i = 0; i < Memory::kDevices; ++i) {
      names->push_back(absl::StrCat("/physical_device:GPU:", i));
    }
    return absl::OkStatus();
  }

  absl::Status CreateDevices(const tensorflow::SessionOptions& options, const std::string& prefix,
                             std::vector<std::unique_ptr<tensorflow::Device>>* devices) override {
    const auto& counts = options.config.device_count();
    const int wanted = counts.contains("GPU") ? counts.at("GPU") : Memory::kDevices;
    for (int i = 0; i < std::min(wanted, Memory::kDevices); ++i) {
      devices->push_back(std::make_unique<Gpu>(options, prefix, i));
    }
    return absl::OkStatus();
  }
};

void CopyBetweenDevices(tensorflow::DeviceContext*, tensorflow::DeviceContext*,
                        tensorflow::Device* source, tensorflow::Device* target, AllocatorAttributes,
                        AllocatorAttributes, const Tensor* from, Tensor* to, int,
                        StatusCallback done) {
  Copy(from, to, source == target ? "" : "between devices", "a tensor", done);
}

// Our kernels copy only their reports to the host, and must take nothing from pageable memory.
void CountKernelsCopy(void* to, const void* from, size_t bytes) {
  if (Memory::Pinned().Holds(static_cast<const char*>(from))) {
    Counters::Get().Copied("to device", bytes, "row numbers");
  } else if (Memory::DeviceOf(from) < 0) {
    Counters::Get().Add("fault: a kernel copies from pageable memory");
  }
  if (Memory::DeviceOf(to) < 0) Counters::Get().Copied("to host", bytes, "a kernel's report");
}

// Only for a pluggable device does TensorFlow pass over its own copy between GPUs.
const bool registered = [] {
  constexpr int kPriority = 1000;  // above that of real GPUs
  tensorflow::DeviceFactory::Register("GPU", std::make_unique<Factory>(), kPriority, true);
  gpu::before_copy = CountKernelsCopy;
  gpu::before_launch = [](const char* name) { Counters::Get().Add(absl::StrCat("launch ", name)); };
  const tensorflow::DeviceType type("GPU");
  return tensorflow::CopyTensor::Register(type, type, CopyBetweenDevices, true).ok();
}();

}  // namespace

#pragma GCC visibility push(default)

// Returns a line for each counter, with its value first, and starts them all again.
extern "C" const char* stand_in_take_counters() {
  static std::string text;
  text.clear();
  for (const auto& [name, value] : Counters::Get().Take()) {
    absl::StrAppend(&text, value, " ", name, "\n");
  }
  return text.c_str();
}

extern "C" void stand_in_limit_memory(int64_t bytes) {
  for (int i = 0; i < Memory::kDevices; ++i) Memory::Of(i).Leave(bytes);
}

#pragma GCC visibility pop

}  // namespace tf_sparse::stand_in
