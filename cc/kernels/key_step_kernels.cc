// Kernels that a step runs on the keys of dynamic tables: routing, reading and admitting them.
// ops/key_ops.cc describes each op. A kernel that writes first locks and checks everything.

#include <vector>

#include "cc/kernels/indexed_variable.h"
#include "cc/kernels/key_kernel.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

absl::Status UniqueKeys(OpKernelContext* context) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(context->input(0), -1, &keys));
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 1, {keys.count}));
  const std::vector<int32_t> firsts = GroupKeys(keys, Output<int32_t>(context, 1));
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 0, {static_cast<int64_t>(firsts.size())}));
  int64_t* distinct = Output<int64_t>(context, 0);
  for (int64_t first : firsts) {
    *distinct++ = keys.Key(first);
    if (keys.words == 2) *distinct++ = keys.Table(first);
  }
  return absl::OkStatus();
}

class KeyOwnersKernel : public GuardedKernel {
 public:
  explicit KeyOwnersKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("first_shards", &firsts_));
    OP_REQUIRES_OK(context, context->GetAttr("shard_counts", &counts_));
    bool valid = !firsts_.empty() && firsts_.size() == counts_.size();
    for (size_t t = 0; valid && t < firsts_.size(); ++t) {
      valid = firsts_[t] >= 0 && Within(counts_[t], 1, INT32_MAX - firsts_[t]);
    }
    OP_REQUIRES(context, valid, Refuse("", "each table needs a first shard and a count."));
  }

  absl::Status Run(OpKernelContext* context) const override {
    Keys keys;
    TF_RETURN_IF_ERROR(ReadKeys(context->input(0), firsts_.size(), &keys));
    TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 0, {keys.count}));
    int32_t* const shards = Output<int32_t>(context, 0);
    for (int64_t i = 0; i < keys.count; ++i) {
      shards[i] = firsts_[keys.Table(i)] + OwnerOf(keys.Key(i), counts_[keys.Table(i)]);
    }
    return absl::OkStatus();
  }

 private:
  std::vector<int32_t> firsts_, counts_;
};

absl::Status LockToReadKeys(OpKernelContext* context, IndexedVariable* shard, Keys* keys) {
  TF_RETURN_IF_ERROR(shard->LockToRead(context));
  return ReadKeys(context->input(1), shard->index().tables.size(), keys);
}

absl::Status ReadRowsOfKeys(OpKernelContext* context, bool marks) {
  bool training;
  TF_RETURN_IF_ERROR(ReadScalar(context, 2, &training));
  IndexedVariable shard;
  Keys keys;
  TF_RETURN_IF_ERROR(LockToReadKeys(context, &shard, &keys));
  if (shard.weights().dtype() != context->expected_output_dtype(0)) {
    return Refuse("", "the variable has another dtype than the result.");
  }
  tensorflow::TensorShape shape({keys.count});
  TF_RETURN_IF_ERROR(shape.AddDimWithStatus(shard.weights().dim_size(1) + marks));
  TF_RETURN_IF_ERROR(shard.rows->Allocate(0, shape));
  if (shape.num_elements() == 0) return absl::OkStatus();
  return shard.rows->Read(keys, training, marks, Output<void>(context, 0));
}

absl::Status FindKeys(OpKernelContext* context) {
  IndexedVariable shard;
  Keys keys;
  TF_RETURN_IF_ERROR(LockToReadKeys(context, &shard, &keys));
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 0, {keys.count}));
  IntraOpTeam team(context);
  shard.index().Find(keys, Output<int64_t>(context, 0), team);
  return absl::OkStatus();
}

absl::Status ExcessKeys(OpKernelContext* context, bool with_counts) {
  IndexedVariable shard;
  Keys keys;
  TF_RETURN_IF_ERROR(LockToReadKeys(context, &shard, &keys));
  const bool counted = context->num_inputs() > 2;
  if (counted) TF_RETURN_IF_ERROR(Expect(context, 2, Shape({keys.count})));
  std::vector<int64_t> result =
      shard.index().Excess(keys, counted ? Data<int64_t>(context->input(2)) : nullptr);
  if (with_counts) {
    for (int64_t count : shard.index().Counts(keys)) result.push_back(count);
  }
  return SetOutput(context, 0, result);
}

absl::Status AdmitKeys(OpKernelContext* context) {
  IndexedVariable shard;
  TF_RETURN_IF_ERROR(shard.LockToWrite(context));
  KeyIndex& index = shard.index();
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(context->input(1), index.tables.size(), &keys));
  const int64_t tables = index.tables.size();
  const bool by_table = context->input(3).dims() > 0;
  if (by_table) TF_RETURN_IF_ERROR(Expect(context, 3, Shape({tables})));
  std::vector<bool> ends;
  for (int64_t t = 0; t < tables; ++t) ends.push_back(Data<bool>(context->input(3))[t * by_table]);
  const bool counted = context->input(2).NumElements() > 0;
  TF_RETURN_IF_ERROR(Expect(context, 2, Shape({counted ? keys.count : 0})));
  std::vector<int64_t> evicted;
  const int64_t* const occurrences = counted ? Data<int64_t>(context->input(2)) : nullptr;
  const std::vector<int64_t> excess = index.Excess(keys, occurrences);
  for (size_t t = 0; t < excess.size(); ++t) {
    const Ledger& ledger = index.tables[t].ledger;
    if (excess[t] > 0) {
      return Refuse("", "the update has ", excess[t], " distinct keys for a shard that holds ",
                    ledger.limit, ".");
    }
    if (ledger.clock >= Stamp::kMaxDate - 1) return Refuse("", "the table has no dates left.");
    evicted.push_back(ledger.evicted);
  }
  Tensor all_rows, all_positions;
  TF_RETURN_IF_ERROR(AllocateKept(tensorflow::DT_INT64, {keys.count}, &all_rows));
  TF_RETURN_IF_ERROR(AllocateKept(tensorflow::DT_INT32, {keys.count}, &all_positions));
  int64_t* const rows = Data<int64_t>(all_rows);
  int32_t* const positions = Data<int32_t>(all_positions);
  IntraOpTeam team(context);
  TF_RETURN_IF_ERROR(shard.rows->Admit(keys.count, [&](const Starter& start) {
    index.Update(keys, occurrences, ends, start, rows, team);
  }));
  int64_t held = 0;
  for (int64_t i = 0; i < keys.count; ++i) {
    positions[held] = i;
    rows[held] = rows[i];
    held += rows[i] >= 0;
  }
  context->set_output(0, all_rows.Slice(0, held));
  context->set_output(1, all_positions.Slice(0, held));
  std::vector<int32_t> began;
  for (size_t t = 0; t < evicted.size(); ++t) {
    if (index.tables[t].ledger.evicted == evicted[t] || shard.entry->has_evicted[t]) continue;
    shard.entry->has_evicted[t] = true;
    began.push_back(t);
  }
  return SetOutput(context, 2, began);
}

// The kernel of an op with one boolean attribute, which kRun is given.
template <absl::Status (*kRun)(OpKernelContext*, bool)>
class FlaggedKernel : public GuardedKernel {
 public:
  explicit FlaggedKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, ReadFlag(context, &flag_));
  }
  absl::Status Run(OpKernelContext* context) const override { return kRun(context, flag_); }

 private:
  bool flag_ = false;
};

TF_SPARSE_KERNEL("TfSparseUniqueKeys", PlainKernel<UniqueKeys>);
TF_SPARSE_KERNEL("TfSparseKeyOwners", KeyOwnersKernel);
TF_SPARSE_INDEX_KERNEL("TfSparseReadKeys", HostMemory("ids").HostMemory("training"),
                       FlaggedKernel<ReadRowsOfKeys>);
TF_SPARSE_INDEX_KERNEL("TfSparseFindKeys", HostMemory("ids").HostMemory("rows"),
                       PlainKernel<FindKeys>);
TF_SPARSE_INDEX_KERNEL("TfSparseExcessKeys",
                       HostMemory("ids").HostMemory("occurrences").HostMemory("excess"),
                       FlaggedKernel<ExcessKeys>);
TF_SPARSE_INDEX_KERNEL("TfSparseAdmitKeys",
                       HostMemory("ids")
                           .HostMemory("occurrences")
                           .HostMemory("ends")
                           .HostMemory("rows")
                           .HostMemory("positions")
                           .HostMemory("began_evicting"),
                       PlainKernel<AdmitKeys>);

}  // namespace
}  // namespace tf_sparse
