// Signatures of the ops on dynamic tables. The rules of ops.cc apply here too.
//
// `variable` is one shard of a stack of tables. It has been given an index by TfSparseCreateIndex,
// which lives as long as the variable does. `ids` are int64 keys for the stack's first table, or
// complex128 whose 16 bytes are a key and then a table's number: TensorFlow has no wider integer.

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace tf_sparse {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::NoOutputs;
using tensorflow::shape_inference::UnknownShape;

template <int kRank>
absl::Status OutputsOfRank(InferenceContext* context) {
  for (int i = 0; i < context->num_outputs(); ++i) {
    context->set_output(i, context->UnknownShapeOfRank(kRank));
  }
  return absl::OkStatus();
}

#define TF_SPARSE_IDS Input("ids: Tids").Attr("Tids: {int64, complex128}")

// Zeros that take memory only where they are later written.
REGISTER_OP("TfSparseReserve")
    .Input("shape: int64")
    .Output("zeros: dtype")
    .Attr("dtype: {float, half, bfloat16, int64}")
    .SetIsStateful()
    .SetShapeFn(UnknownShape);

// The distinct ids in the order that they first occur, and each id's place among them.
REGISTER_OP("TfSparseUniqueKeys")
    .TF_SPARSE_IDS.Output("distinct_ids: Tids")
    .Output("places: int32")
    .SetShapeFn(OutputsOfRank<1>);

// The shard of each id. Table i is spread over shard_counts[i] shards from first_shards[i] on.
REGISTER_OP("TfSparseKeyOwners")
    .TF_SPARSE_IDS.Output("shards: int32")
    .Attr("first_shards: list(int)")
    .Attr("shard_counts: list(int)")
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

// Gives a variable its index. Each table has a row of `rules`: its first row, room, min_count, ttl,
// whether it evicts by count, its distribution, and whether it learns a row for unknown keys and
// keeps strings, as in cpu/key_table.h. It has two `parameters` for that distribution. A table can
// hold no key until TfSparseClearKeys has given it a limit.
REGISTER_OP("TfSparseCreateIndex")
    .Input("variable: resource")
    .Input("rules: int64")
    .Input("parameters: float")
    .SetShapeFn(NoOutputs);

// From now on and for as long as it lives, `state` gets `value` in each row that a key takes. So it
// does at once in the rows that are taken. It is float32 or int64, and has the variable's rows.
REGISTER_OP("TfSparseAttachState")
    .Input("variable: resource")
    .Input("state: resource")
    .Input("value: double")
    .SetShapeFn(NoOutputs);

// KeyIndex::Read in cpu/key_index.h.
REGISTER_OP("TfSparseReadKeys")
    .Input("variable: resource")
    .TF_SPARSE_IDS.Input("training: bool")
    .Output("found: dtype")
    .Attr("dtype: {float, half, bfloat16}")
    .Attr("marks: bool = false")
    .SetShapeFn(OutputsOfRank<2>);

// Each id's row, or -1.
REGISTER_OP("TfSparseFindKeys")
    .Input("variable: resource")
    .TF_SPARSE_IDS.Output("rows: int64")
    .SetShapeFn(OutputsOfRank<1>);

// KeyIndex::Excess for each table. With `counts`, that is followed by KeyIndex::Counts. It may
// be given one vector of `occurrences`.
REGISTER_OP("TfSparseExcessKeys")
    .Input("variable: resource")
    .TF_SPARSE_IDS.Input("occurrences: N * int64")
    .Output("excess: int64")
    .Attr("N: int >= 0 = 0")
    .Attr("counts: bool = false")
    .SetShapeFn(OutputsOfRank<1>);

// KeyIndex::Update. `occurrences` may be empty for ones, and `ends` is a scalar or has an entry for
// each table. Returns the rows that take a step, their ids' positions, and the numbers of the
// tables that evicted for the first time.
REGISTER_OP("TfSparseAdmitKeys")
    .Input("variable: resource")
    .TF_SPARSE_IDS.Input("occurrences: int64")
    .Input("ends: bool")
    .Output("rows: int64")
    .Output("positions: int32")
    .Output("began_evicting: int32")
    .SetShapeFn(OutputsOfRank<1>);

// The ops below act on one table, between steps.
#define TF_SPARSE_TABLE Input("variable: resource").Attr("table: int")

// Forgets all keys and their state. `ledger` has the fields of a Ledger, in order.
REGISTER_OP("TfSparseClearKeys").TF_SPARSE_TABLE.Input("ledger: int64").SetShapeFn(NoOutputs);

// The fields of the Ledger, how many keys are held and how many wait, a place beyond all held, and
// the fields of KeyTraffic.
REGISTER_OP("TfSparseKeyLedger")
    .TF_SPARSE_TABLE.Output("ledger: int64")
    .SetShapeFn(OutputsOfRank<1>);

// The key, count, date and place of up to `count` held or waiting keys, from a place on. With a
// stride, it takes only the first key that it soon finds in each run of so many places.
REGISTER_OP("TfSparseListKeys")
    .TF_SPARSE_TABLE.Input("first_place: int64")
    .Input("count: int64")
    .Input("strides: N * int64")
    .Output("records: int64")
    .Attr("waiting: bool")
    .Attr("N: int >= 0 = 0")
    .SetShapeFn(OutputsOfRank<2>);

// KeyTable::Restore for each of such records. Their rows are started as those of new keys are.
REGISTER_OP("TfSparseRestoreKeys")
    .TF_SPARSE_TABLE.Input("records: int64")
    .Attr("waiting: bool")
    .SetShapeFn(NoOutputs);

// KeyTable::Include. With `only_check` it changes nothing.
REGISTER_OP("TfSparseIncludeKeys")
    .TF_SPARSE_TABLE.Input("keys: int64")
    .Output("fit: bool")
    .Attr("only_check: bool")
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

REGISTER_OP("TfSparseDropKeys").TF_SPARSE_TABLE.Input("keys: int64").SetShapeFn(NoOutputs);

// Ends up to two `updates` without adding a key, and then expires the keys dated `date` or earlier.
REGISTER_OP("TfSparseAgeKeys")
    .TF_SPARSE_TABLE.Input("updates: int64")
    .Input("date: int64")
    .SetShapeFn(NoOutputs);

}  // namespace
}  // namespace tf_sparse
