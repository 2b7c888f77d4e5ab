// Kernels that create dynamic tables, and those that read or change one table between steps.
// ops/key_ops.cc describes each op. A kernel that writes first locks and checks everything.

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cc/cpu/pages.h"
#include "cc/kernels/table_call.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {

GpuWork::Maker GpuWork::make = nullptr;

namespace {

using tensorflow::OpKernelContext;
using tensorflow::Tensor;

constexpr int kRuleFields = 8, kLedgerFields = 6, kRecordFields = 4;
// So that a sample of a table that has shrunk costs no pass over all its places.
constexpr int64_t kLongestSearch = 1024;

absl::Status Reserve(OpKernelContext* context) {
  struct PageAllocator : tensorflow::Allocator {
    std::string Name() override { return "tf_sparse_pages"; }
    void* AllocateRaw(size_t, size_t bytes) override { return ReservePages(bytes); }
    void DeallocateRaw(void* pages) override { ReleasePages(pages); }
  };
  static auto* const allocator = new PageAllocator;
  TF_RETURN_IF_ERROR(Expect(context, 0, Shape({-1})));
  const Tensor& dims = context->input(0);
  tensorflow::TensorShape shape;
  TF_RETURN_IF_ERROR(tensorflow::TensorShape::BuildTensorShape(
      {Data<int64_t>(dims), static_cast<size_t>(dims.NumElements())}, &shape));
  const Tensor zeros(allocator, context->expected_output_dtype(0), shape);
  if (!zeros.IsInitialized()) {
    return absl::ResourceExhaustedError("No address space for shape " + shape.DebugString());
  }
  context->set_output(0, zeros);
  return absl::OkStatus();
}

absl::Status CreateIndex(OpKernelContext* context) {
  TF_RETURN_IF_ERROR(Expect(context, 1, Shape({-1, kRuleFields})));
  const int64_t count = context->input(1).dim_size(0);
  TF_RETURN_IF_ERROR(Expect(context, 2, Shape({count, 2})));
  if (count == 0) return Refuse("", "an index needs a table.");
  const auto entry = std::make_shared<IndexOfVariable>();
  for (int64_t t = 0; t < count; ++t) {
    const int64_t* const rule = Data<int64_t>(context->input(1)) + t * kRuleFields;
    const float* const parameters = Data<float>(context->input(2)) + t * 2;
    if (!Within(rule[0], entry->rows, kMaxIds) || !Within(rule[1], 0, kMaxIds - rule[0]) ||
        !Within(rule[2], 1, Stamp::kMaxCount) || rule[3] < 0 ||
        !Within(rule[5], 0, static_cast<int>(Distribution::kTruncatedNormal))) {
      return Refuse("", "the rules of table ", t, " are out of range.");
    }
    const Initializer initializer{static_cast<Distribution>(rule[5]), parameters[0], parameters[1]};
    const KeyRules rules{rule[0],      rule[1],     rule[2],      rule[3],
                         rule[4] != 0, initializer, rule[6] != 0, rule[7] != 0};
    entry->index.tables.emplace_back(rules, Ledger());
    entry->rows = rule[0] + rule[1];
  }
  entry->has_evicted.resize(count);
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  TF_RETURN_IF_ERROR(FindVariable(context, 0, "", &variable));
  if (IndexRegistry::Get().Add(variable.get(), entry)) return absl::OkStatus();
  return Refuse("", "the variable has an index already.");
}

absl::Status AttachState(OpKernelContext* context) {
  double value;
  TF_RETURN_IF_ERROR(ReadScalar(context, 2, &value));
  tensorflow::core::RefCountPtr<tensorflow::Var> state;
  TF_RETURN_IF_ERROR(FindVariable(context, 1, "", &state));
  IndexedVariable shard;
  TF_RETURN_IF_ERROR(shard.LockToWrite(
      context, {{tensorflow::core::WeakPtr<tensorflow::Var>(state.get()), value}}));
  for (const KeyTable& table : shard.index().tables) {
    TF_RETURN_IF_ERROR(shard.rows->Refresh(table, shard.arrays.states.back()));
  }
  return absl::OkStatus();
}

absl::Status ClearKeys(TableCall& call) {
  TF_RETURN_IF_ERROR(Expect(call.context, 1, Shape({kLedgerFields})));
  const int64_t* const fields = Data<int64_t>(call.context->input(1));
  const Ledger ledger{fields[0], fields[1], fields[2], fields[3], fields[4], fields[5]};
  const KeyRules rules = call.table().rules;
  const auto is_tally = [](int64_t n) { return Within(n, 0, INT64_MAX / 2); };
  if (!Within(ledger.limit, 0, rules.room) || !Within(ledger.clock, 0, Stamp::kMaxDate - 1) ||
      !std::all_of(fields + 3, fields + kLedgerFields, is_tally)) {
    return Refuse("", "the ledger is out of range.");
  }
  KeyTable empty(rules, ledger);
  empty.traffic = call.table().traffic;
  for (const StateArray& state : call.shard.arrays.states) {
    TF_RETURN_IF_ERROR(call.shard.rows->Refresh(call.table(), state));
  }
  call.table() = std::move(empty);
  return absl::OkStatus();
}

absl::Status KeyLedger(TableCall& call) {
  const KeyTable& table = call.table();
  const auto [limit, seed, clock, admitted, expired, evicted] = table.ledger;
  const auto [updates, distinct, occurrences, unknown] = table.traffic;
  return SetOutput<int64_t>(
      call.context, 0,
      {limit, seed, clock, admitted, expired, evicted, table.held.size(), table.waiting.size(),
       table.held.end(), updates, distinct, occurrences, unknown});
}

absl::Status ListKeys(TableCall& call) {
  int64_t first, count, stride = 1, listed = 0;
  if (call.context->num_inputs() > 3) TF_RETURN_IF_ERROR(ReadScalar(call.context, 3, &stride));
  if (!Within(stride, 1, kMaxIds)) return Refuse("", "the stride is out of range.");
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 1, &first));
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 2, &count));
  const KeySet& set = call.flag ? call.table().waiting : call.table().held;
  std::vector<int64_t> fields;
  for (int64_t place = std::max<int64_t>(first, 0); place < set.end() && listed < count;
       place += stride) {
    const int64_t last = std::min(place + std::min(stride, kLongestSearch), set.end()) - 1;
    int64_t at = place;
    while (at < last && set[at].is_free()) ++at;
    const Record& record = set[at];
    if (record.is_free()) continue;
    fields.insert(fields.end(), {record.key, record.stamp.count(), record.stamp.date(), at});
    ++listed;
  }
  return SetOutput(call.context, 0, fields, tensorflow::TensorShape({listed, kRecordFields}));
}

absl::Status RestoreKeys(TableCall& call) {
  TF_RETURN_IF_ERROR(Expect(call.context, 1, Shape({-1, kRecordFields})));
  const Tensor& records = call.context->input(1);
  const int64_t *const begin = Data<int64_t>(records), *const end = begin + records.NumElements();
  KeyTable& table = call.table();
  for (const int64_t* fields = begin; fields < end; fields += kRecordFields) {
    if (fields[1] < 0 || !Within(fields[2], 0, table.ledger.clock + 1)) {
      return Refuse("", "key ", fields[0], " has a count or a date that is out of range.");
    }
  }
  return call.Admit(call.flag ? 0 : records.dim_size(0), [&] {
    std::vector<int64_t> places;
    for (const int64_t* fields = begin; fields < end; fields += kRecordFields) {
      const Record record{fields[0], Stamp::Of(fields[2], fields[1])};
      const int64_t place = table.Restore(record, fields[3], call.flag);
      if (place >= 0 && !call.flag) places.push_back(place);
    }
    // A place may have changed hands, and two threads must not start one row.
    std::sort(places.begin(), places.end());
    places.erase(std::unique(places.begin(), places.end()), places.end());
    return places;
  });
}

absl::Status IncludeKeys(TableCall& call) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(call.context->input(1), 1, &keys));
  std::vector<int64_t> distinct;
  for (int32_t first : GroupKeys(keys, MakeBuffer<int32_t>(keys.count).get())) {
    distinct.push_back(keys.Key(first));
  }
  return call.Admit(call.flag ? 0 : distinct.size(), [&] {
    std::vector<int64_t> added;
    call.context->set_output(0,
                             Tensor(call.table().Include(distinct, call.flag ? nullptr : &added)));
    return added;
  });
}

absl::Status DropKeys(TableCall& call) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(call.context->input(1), 1, &keys));
  for (int64_t i = 0; i < keys.count; ++i) call.table().Drop(keys.Key(i));
  return absl::OkStatus();
}

absl::Status AgeKeys(TableCall& call) {
  int64_t updates, date;
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 1, &updates));
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 2, &date));
  KeyTable& table = call.table();
  if (!Within(updates, 0, 2) || table.ledger.clock + updates >= Stamp::kMaxDate) {
    return Refuse("", "the table cannot grow ", updates, " updates older.");
  }
  while (updates-- > 0) table.EndUpdate();
  table.Expire(std::min(date, table.ledger.clock));
  return absl::OkStatus();
}

TF_SPARSE_KERNEL("TfSparseReserve", PlainKernel<Reserve>);
TF_SPARSE_INDEX_KERNEL("TfSparseCreateIndex", HostMemory("rules").HostMemory("parameters"),
                       PlainKernel<CreateIndex>);
TF_SPARSE_INDEX_KERNEL("TfSparseAttachState", HostMemory("state").HostMemory("value"),
                       PlainKernel<AttachState>);
TF_SPARSE_INDEX_KERNEL("TfSparseClearKeys", HostMemory("ledger"), TableKernel<ClearKeys, true>);
TF_SPARSE_INDEX_KERNEL("TfSparseKeyLedger", HostMemory("ledger"), TableKernel<KeyLedger, false>);
TF_SPARSE_INDEX_KERNEL(
    "TfSparseListKeys",
    HostMemory("first_place").HostMemory("count").HostMemory("strides").HostMemory("records"),
    TableKernel<ListKeys, false>);
TF_SPARSE_INDEX_KERNEL("TfSparseRestoreKeys", HostMemory("records"),
                       TableKernel<RestoreKeys, true>);
TF_SPARSE_INDEX_KERNEL("TfSparseIncludeKeys", HostMemory("keys").HostMemory("fit"),
                       TableKernel<IncludeKeys, true>);
TF_SPARSE_INDEX_KERNEL("TfSparseDropKeys", HostMemory("keys"), TableKernel<DropKeys, true>);
TF_SPARSE_INDEX_KERNEL("TfSparseAgeKeys", HostMemory("updates").HostMemory("date"),
                       TableKernel<AgeKeys, true>);

}  // namespace
}  // namespace tf_sparse
