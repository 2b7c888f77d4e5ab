// The kernel of an op that acts on one dynamic table of a shard.
#ifndef TF_SPARSE_CC_KERNELS_TABLE_CALL_H_
#define TF_SPARSE_CC_KERNELS_TABLE_CALL_H_

#include <vector>

#include "cc/kernels/indexed_variable.h"
#include "cc/kernels/key_kernel.h"

namespace tf_sparse {

// What such an op is given.
struct TableCall {
  // Locks the shard, and checks the table's number.
  absl::Status Lock(bool to_write) {
    TF_RETURN_IF_ERROR(to_write ? shard.LockToWrite(context) : shard.LockToRead(context));
    if (Within(number, 0, shard.index().tables.size() - 1)) return absl::OkStatus();
    return Refuse("", "the variable has no table ", number, ".");
  }

  KeyTable& table() { return shard.index().tables[number]; }

  // Calls add(), which returns the places of at most so many new keys, and starts their rows.
  template <class Add>
  absl::Status Admit(int64_t most, const Add& add) {
    IntraOpTeam team(context);
    return shard.rows->Admit(most, [&](const Starter& start) { start(number, add(), team); });
  }

  tensorflow::OpKernelContext* context;
  int64_t number;
  bool flag = false;  // the op's boolean attribute, if it has one
  IndexedVariable shard;
};

template <absl::Status (*kRun)(TableCall&), bool kWrites>
class TableKernel : public GuardedKernel {
 public:
  explicit TableKernel(tensorflow::OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
    OP_REQUIRES_OK(context, ReadFlag(context, &flag_));
  }

  absl::Status Run(tensorflow::OpKernelContext* context) const override {
    TableCall call{context, table_, flag_};
    TF_RETURN_IF_ERROR(call.Lock(kWrites));
    return kRun(call);
  }

 private:
  int64_t table_;
  bool flag_ = false;
};

}  // namespace tf_sparse

#endif  // TF_SPARSE_CC_KERNELS_TABLE_CALL_H_
