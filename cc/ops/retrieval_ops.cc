// Signatures of the ops that search a table, draw from it, and keep its strings. The rules of
// ops.cc apply here too, and key_ops.cc describes `variable`, `table` and `ids`.

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace tf_sparse {
namespace {

using tensorflow::shape_inference::UnknownShape;

// A search covers the held keys of a `table`. If it has a `run` instead, that is a first row, a
// count, the first row's id and the step between ids, and the variable needs no index. `excluded`
// has a query's number and an id in each row.
#define TF_SPARSE_SEARCH                       \
  Input("variable: resource")                  \
      .Input("queries: float")                 \
      .Input("excluded: int64")                \
      .Attr("metric: {'dot', 'cosine', 'l2'}") \
      .Attr("table: int = 0")                  \
      .Attr("run: list(int) = []")

// Nearest in cpu/search.h.
REGISTER_OP("TfSparseNearest")
    .TF_SPARSE_SEARCH.Input("k: int64")
    .Output("ids: int64")
    .Output("scores: float")
    .SetShapeFn(UnknownShape);

// Compare in cpu/search.h. Each row of the result has the fields of a Standing.
REGISTER_OP("TfSparseCompare")
    .TF_SPARSE_SEARCH.Input("labels: int64")
    .Input("label_rows: float")
    .Output("standings: int64")
    .SetShapeFn(UnknownShape);

// PlaceSampler::Draw, among a table's held keys.
REGISTER_OP("TfSparseDrawKeys")
    .Input("variable: resource")
    .Input("uniforms: double")
    .Input("power: double")
    .Output("keys: int64")
    .Output("weights: double")
    .Output("total: double")
    .Attr("table: int")
    .SetShapeFn(UnknownShape);

// DrawnRuns::Note, for this process. It returns the ids again.
REGISTER_OP("TfSparseNoteDrawn")
    .Input("ids: Tids")
    .Output("same_ids: Tids")
    .Attr("Tids: {int64, complex128}")
    .Attr("stack: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

// DrawnRuns::Take, for this process.
REGISTER_OP("TfSparseOccurrences")
    .Input("ids: Tids")
    .Output("occurrences: int64")
    .Attr("Tids: {int64, complex128}")
    .Attr("stack: int")
    .SetIsStateful()
    .SetShapeFn(tensorflow::shape_inference::UnchangedShape);

// Gives each held key that has no string this one. Unless `only_held`, the others' are offered, as
// in cpu/key_strings.h. It returns a scalar for later ops to wait for.
REGISTER_OP("TfSparseOfferStrings")
    .Input("variable: resource")
    .Input("keys: int64")
    .Input("strings: string")
    .Output("done: bool")
    .Attr("table: int")
    .Attr("only_held: bool")
    .SetShapeFn(tensorflow::shape_inference::ScalarShape);

// Each held key's string. Unless `only_held`, also that of a key which has just lost its row.
REGISTER_OP("TfSparseReadStrings")
    .Input("variable: resource")
    .Input("keys: int64")
    .Output("strings: string")
    .Attr("table: int")
    .Attr("only_held: bool = true")
    .SetShapeFn(UnknownShape);

}  // namespace
}  // namespace tf_sparse
