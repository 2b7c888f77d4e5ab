// The GPU core's work on the rows of dynamic tables. The rules of gpu.h apply, but any count may
// be 0. The row numbers come from our own index, and are not checked.
#ifndef TF_SPARSE_CC_GPU_KEYS_H_
#define TF_SPARSE_CC_GPU_KEYS_H_

#include "cc/core/key_rows.h"
#include "cc/gpu/queue.h"

namespace tf_sparse::gpu {

void Enqueue(Queue& queue, const RowRead& read);
void Enqueue(Queue& queue, const RowStart& start);
void Enqueue(Queue& queue, const StateRefresh& refresh);

}  // namespace tf_sparse::gpu

#endif  // TF_SPARSE_CC_GPU_KEYS_H_
