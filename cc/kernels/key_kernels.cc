// Kernels of the ops on dynamic tables. Each locks, checks everything, and only then writes.

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "cc/cpu/pages.h"
#include "cc/kernels/guarded.h"
#include "cc/kernels/indexed_variable.h"
#include "cc/kernels/launch.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace tf_sparse {
namespace {

using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;

constexpr int kRuleFields = 6, kLedgerFields = 6, kRecordFields = 4;

// A negative number of `tables` allows any table.
absl::Status ReadKeys(const Tensor& ids, int64_t tables, Keys* keys) {
  TF_RETURN_IF_ERROR(CheckIds("", ids.shape()));
  *keys = {Data<int64_t>(ids), ids.NumElements(), ids.dtype() == tensorflow::DT_INT64 ? 1 : 2};
  for (int64_t i = 0; keys->words == 2 && tables >= 0 && i < keys->count; ++i) {
    if (keys->Table(i) < 0 || keys->Table(i) >= tables) {
      return Refuse("", "id ", i, " is for table ", keys->Table(i), " of ", tables, ".");
    }
  }
  return absl::OkStatus();
}

// -1 stands for any size.
absl::Status Expect(OpKernelContext* context, int input, const Shape& shape) {
  const tensorflow::TensorShape& given = context->input(input).shape();
  if (shape.IsCompatibleWith(given)) return absl::OkStatus();
  return Refuse("", "input ", input, " must have shape ", shape.DebugString(), ", but has ",
                given.DebugString(), ".");
}

template <class T>
absl::Status ReadScalar(OpKernelContext* context, int input, T* value) {
  TF_RETURN_IF_ERROR(Expect(context, input, tensorflow::TensorShape()));
  *value = *Data<T>(context->input(input));
  return absl::OkStatus();
}

template <class T>
absl::Status SetOutput(OpKernelContext* context, int index, const std::vector<T>& values,
                       std::optional<tensorflow::TensorShape> shape = std::nullopt) {
  const tensorflow::TensorShape vector({static_cast<int64_t>(values.size())});
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, index, shape.value_or(vector)));
  std::copy(values.begin(), values.end(), Output<T>(context, index));
  return absl::OkStatus();
}

bool Within(int64_t value, int64_t least, int64_t most) { return least <= value && value <= most; }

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
    entry->index.tables.emplace_back(
        KeyRules{rule[0], rule[1], rule[2], rule[3], rule[4] != 0, initializer}, Ledger());
    entry->rows = rule[0] + rule[1];
  }
  entry->has_evicted.resize(count);
  tensorflow::core::RefCountPtr<tensorflow::Var> variable;
  TF_RETURN_IF_ERROR(FindVariable(context, 0, "", &variable));
  if (IndexRegistry::Get().Add(variable.get(), entry)) return absl::OkStatus();
  return Refuse("", "the variable has an index already.");
}

// Starts the state afresh in every row that the table has used.
void Refresh(const KeyTable& table, const StateArray& state) {
  for (int64_t place = 0; place < table.held.end(); ++place) {
    char* const row = state.rows.Row(table.rules.first_row + place);
    std::copy(state.fresh_row.begin(), state.fresh_row.end(), row);
  }
}

absl::Status AttachState(OpKernelContext* context) {
  double value;
  TF_RETURN_IF_ERROR(ReadScalar(context, 2, &value));
  tensorflow::core::RefCountPtr<tensorflow::Var> state;
  TF_RETURN_IF_ERROR(FindVariable(context, 1, "", &state));
  IndexedVariable shard;
  TF_RETURN_IF_ERROR(shard.LockToWrite(
      context, {{tensorflow::core::WeakPtr<tensorflow::Var>(state.get()), value}}));
  for (const KeyTable& table : shard.index().tables) Refresh(table, shard.arrays.states.back());
  return absl::OkStatus();
}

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
  TF_RETURN_IF_ERROR(AllocateKeptOutput(context, 0, shape));
  if (shape.num_elements() == 0) return absl::OkStatus();
  IntraOpTeam team(context);
  shard.index().Read(keys, shard.arrays, training, marks, Output<void>(context, 0), team);
  return absl::OkStatus();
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
  std::vector<int64_t> result = shard.index().Excess(keys);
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
  const std::vector<int64_t> excess = index.Excess(keys);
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
  index.Update(keys, counted ? Data<int64_t>(context->input(2)) : nullptr, ends, shard.arrays, rows,
               team);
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

// What an op on one table is given.
struct TableCall {
  KeyTable& table() { return shard.index().tables[number]; }

  void Start(const std::vector<int64_t>& places) {
    IntraOpTeam team(context);
    shard.index().Start(number, places, shard.arrays, team);
  }

  OpKernelContext* context;
  int64_t number;
  bool flag;  // the op's attribute `waiting` or `only_check`
  IndexedVariable shard;
};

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
  for (const StateArray& state : call.shard.arrays.states) Refresh(call.table(), state);
  call.table() = std::move(empty);
  return absl::OkStatus();
}

absl::Status KeyLedger(TableCall& call) {
  const KeyTable& table = call.table();
  const auto [limit, seed, clock, admitted, expired, evicted] = table.ledger;
  return SetOutput<int64_t>(
      call.context, 0,
      {limit, seed, clock, admitted, expired, evicted, table.held.size(), table.waiting.size()});
}

absl::Status ListKeys(TableCall& call) {
  int64_t first, count, listed = 0;
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 1, &first));
  TF_RETURN_IF_ERROR(ReadScalar(call.context, 2, &count));
  const KeySet& set = call.flag ? call.table().waiting : call.table().held;
  std::vector<int64_t> fields;
  for (int64_t place = std::max<int64_t>(first, 0); place < set.end() && listed < count; ++place) {
    const Record& record = set[place];
    if (record.is_free()) continue;
    fields.insert(fields.end(), {record.key, record.stamp.count(), record.stamp.date(), place});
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
  std::vector<int64_t> places;
  for (const int64_t* fields = begin; fields < end; fields += kRecordFields) {
    const Record record{fields[0], Stamp::Of(fields[2], fields[1])};
    const int64_t place = table.Restore(record, fields[3], call.flag);
    if (place >= 0 && !call.flag) places.push_back(place);
  }
  // A place may have changed hands, and two threads must not start one row.
  std::sort(places.begin(), places.end());
  places.erase(std::unique(places.begin(), places.end()), places.end());
  call.Start(places);
  return absl::OkStatus();
}

absl::Status IncludeKeys(TableCall& call) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(call.context->input(1), 1, &keys));
  std::vector<int64_t> distinct, added;
  for (int32_t first : GroupKeys(keys, MakeBuffer<int32_t>(keys.count).get())) {
    distinct.push_back(keys.Key(first));
  }
  const bool fit = call.table().Include(distinct, call.flag ? nullptr : &added);
  call.Start(added);
  call.context->set_output(0, Tensor(fit));
  return absl::OkStatus();
}

absl::Status DropKeys(TableCall& call) {
  Keys keys;
  TF_RETURN_IF_ERROR(ReadKeys(call.context->input(1), 1, &keys));
  for (int64_t i = 0; i < keys.count; ++i) call.table().Drop(keys.Key(i));
  return absl::OkStatus();
}

template <absl::Status (*kRun)(OpKernelContext*)>
class PlainKernel : public GuardedKernel {
 public:
  using GuardedKernel::GuardedKernel;
  absl::Status Run(OpKernelContext* context) const override { return kRun(context); }
};

// Reads whichever of the boolean attributes the op has.
absl::Status ReadFlag(OpKernelConstruction* context, bool* flag) {
  for (const char* name : {"counts", "marks", "only_check", "waiting"}) {
    if (context->HasAttr(name)) return context->GetAttr(name, flag);
  }
  return absl::OkStatus();
}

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

template <absl::Status (*kRun)(TableCall&), bool kWrites>
class TableKernel : public GuardedKernel {
 public:
  explicit TableKernel(OpKernelConstruction* context) : GuardedKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table", &table_));
    OP_REQUIRES_OK(context, ReadFlag(context, &flag_));
  }

  absl::Status Run(OpKernelContext* context) const override {
    TableCall call{context, table_, flag_};
    TF_RETURN_IF_ERROR(kWrites ? call.shard.LockToWrite(context) : call.shard.LockToRead(context));
    if (!Within(table_, 0, call.shard.index().tables.size() - 1)) {
      return Refuse("", "the variable has no table ", table_, ".");
    }
    return kRun(call);
  }

 private:
  int64_t table_;
  bool flag_ = false;
};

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

#define TF_SPARSE_KERNEL(name, ...) REGISTER_KERNEL_BUILDER(Name(name).Device("CPU"), __VA_ARGS__)

TF_SPARSE_KERNEL("TfSparseReserve", PlainKernel<Reserve>);
TF_SPARSE_KERNEL("TfSparseUniqueKeys", PlainKernel<UniqueKeys>);
TF_SPARSE_KERNEL("TfSparseKeyOwners", KeyOwnersKernel);
TF_SPARSE_KERNEL("TfSparseCreateIndex", PlainKernel<CreateIndex>);
TF_SPARSE_KERNEL("TfSparseAttachState", PlainKernel<AttachState>);
TF_SPARSE_KERNEL("TfSparseReadKeys", FlaggedKernel<ReadRowsOfKeys>);
TF_SPARSE_KERNEL("TfSparseFindKeys", PlainKernel<FindKeys>);
TF_SPARSE_KERNEL("TfSparseExcessKeys", FlaggedKernel<ExcessKeys>);
TF_SPARSE_KERNEL("TfSparseAdmitKeys", PlainKernel<AdmitKeys>);
TF_SPARSE_KERNEL("TfSparseClearKeys", TableKernel<ClearKeys, true>);
TF_SPARSE_KERNEL("TfSparseKeyLedger", TableKernel<KeyLedger, false>);
TF_SPARSE_KERNEL("TfSparseListKeys", TableKernel<ListKeys, false>);
TF_SPARSE_KERNEL("TfSparseRestoreKeys", TableKernel<RestoreKeys, true>);
TF_SPARSE_KERNEL("TfSparseIncludeKeys", TableKernel<IncludeKeys, true>);
TF_SPARSE_KERNEL("TfSparseDropKeys", TableKernel<DropKeys, true>);

}  // namespace
}  // namespace tf_sparse
