// Kernels of TfSparseTakeTurn and TfSparseEndTurn. cpu/turns.h has the rules.
#ifndef TF_SPARSE_CC_KERNELS_TURN_KERNELS_H_
#define TF_SPARSE_CC_KERNELS_TURN_KERNELS_H_

#include <atomic>
#include <memory>
#include <string>
#include <utility>

#include "cc/cpu/turns.h"
#include "cc/kernels/guarded.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/variant.h"
#include "tensorflow/core/framework/variant_encode_decode.h"

namespace tf_sparse {

inline Turns& TurnsOfProcess() {
  static auto* const turns = new Turns;
  return *turns;
}

// A turn that has begun. It also ends with the last tensor that holds it, as when its step fails.
class Turn {
 public:
  explicit Turn(Turns::Tables tables) : tables_(std::move(tables)) {}
  ~Turn() { End(); }

  void End() {
    if (!ended_.exchange(true)) TurnsOfProcess().End(tables_);
  }

 private:
  const Turns::Tables tables_;
  std::atomic<bool> ended_{false};
};

// What a variant tensor needs of its value. A turn means nothing in another process.
struct TurnInTensor {
  std::string TypeName() const { return "tf_sparse::Turn"; }
  void Encode(tensorflow::VariantTensorData*) const {}
  bool Decode(const tensorflow::VariantTensorData&) { return false; }

  std::shared_ptr<Turn> turn;
};

class TakeTurnKernel : public tensorflow::AsyncOpKernel {
 public:
  explicit TakeTurnKernel(tensorflow::OpKernelConstruction* context) : AsyncOpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("tables", &tables_));
  }

  void ComputeAsync(tensorflow::OpKernelContext* context, DoneCallback done) override {
    tensorflow::Tensor* output;
    OP_REQUIRES_OK_ASYNC(context, context->allocate_output(0, {}, &output), done);
    TurnsOfProcess().Take(tables_, [this, output, done = std::move(done)] {
      output->scalar<tensorflow::Variant>()() = TurnInTensor{std::make_shared<Turn>(tables_)};
      done();
    });
  }

  bool IsExpensive() override { return false; }

 private:
  Turns::Tables tables_;
};

class EndTurnKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;

  absl::Status Run(tensorflow::OpKernelContext* context) const override {
    const tensorflow::Tensor& input = context->input(0);
    const TurnInTensor* const given =
        input.dims() == 0 ? input.scalar<tensorflow::Variant>()().get<TurnInTensor>() : nullptr;
    if (!given) return absl::InvalidArgumentError("The input is not from TfSparseTakeTurn.");
    given->turn->End();
    return absl::OkStatus();
  }

  bool IsExpensive() override { return false; }
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_TURN_KERNELS_H_
