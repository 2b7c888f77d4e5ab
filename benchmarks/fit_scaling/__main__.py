"""Times a `fit` step on a table of 40k rows and on one of 4M, with each option, in turns."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import tf_sparse
from benchmarks.common.workloads import Workload
from tf_sparse import SparseAdam

SIZES = (40_000, 4_000_000)
WIDTH, FEATURES, BATCH, ROUNDS = 64, 8, 512, 5


def multi_optimizer() -> keras.Optimizer:
    mapping = keras.optimizers.OptimizerMap(
        keras.optimizers.Adam(), {".*embeddings.*": SparseAdam()}
    )
    return keras.optimizers.MultiOptimizer(mapping)


def adam(**options: Any) -> Callable[[], keras.Optimizer]:
    return lambda: SparseAdam(**options)


# Each is an optimizer, and the layer's options; "policy" is the model's dtype policy.
OPTIONS: dict[str, tuple[Callable[[], keras.Optimizer], dict[str, Any]]] = {
    "SparseAdam": (adam(), {}),
    "SparseAdagrad": (tf_sparse.SparseAdagrad, {}),
    "SparseSGD, momentum": (lambda: tf_sparse.SparseSGD(momentum=0.9), {}),
    "amsgrad, per_row, mean, l2": (
        adam(amsgrad=True, bias_correction="per_row", duplicates="mean", l2=1e-4),
        {},
    ),
    "schedule": (adam(learning_rate=keras.optimizers.schedules.CosineDecay(1e-3, 1000)), {}),
    "clipnorm": (adam(clipnorm=1.0), {}),
    "global_clipnorm": (adam(global_clipnorm=1.0), {}),
    "clipvalue": (adam(clipvalue=1.0), {}),
    "weight_decay": (adam(weight_decay=0.01), {}),
    "gradient_accumulation_steps=3": (adam(gradient_accumulation_steps=3), {}),
    "loss_scale_factor": (adam(loss_scale_factor=128.0), {}),
    "use_ema": (adam(use_ema=True), {}),
    "LossScaleOptimizer, mixed_float16": (
        lambda: tf_sparse.LossScaleOptimizer(SparseAdam()),
        {"policy": "mixed_float16"},
    ),
    "mixed_bfloat16": (adam(), {"policy": "mixed_bfloat16"}),
    "MultiOptimizer": (multi_optimizer, {}),
    "embeddings_regularizer": (adam(), {"embeddings_regularizer": "l2"}),
    "embeddings_constraint": (adam(), {"embeddings_constraint": keras.constraints.MaxNorm(axis=1)}),
    "num_shards=4": (adam(), {"num_shards": 4}),
    'out_of_range="zeros"': (adam(), {"out_of_range": "zeros"}),
}


class StepTimes(keras.callbacks.Callback):
    """The mean step of each `fit`, so that an option which works now and then is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.means: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self.start = time.perf_counter()
        else:
            self.mean = 1000 * (time.perf_counter() - self.start) / batch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.means.append(self.mean)


def build(
    rows: int, optimizer: keras.Optimizer, policy: str = "float32", **options: Any
) -> keras.Model:
    keras.config.set_dtype_policy(policy)
    ids = keras.Input((FEATURES,), dtype="int64")
    hidden = keras.layers.Flatten()(tf_sparse.DistEmbedding(rows, WIDTH, **options)(ids))
    model = keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dense(64, "relu")(hidden)))
    model.compile(optimizer, "mse")
    return model


def main() -> None:
    warnings.filterwarnings("error", module="tf_sparse", category=UserWarning)
    data = []
    for rows in SIZES:
        batches = [
            b
            for seed in range(4)
            for b in Workload(rows, WIDTH, BATCH * FEATURES, 1.05).id_batches(seed)
        ]
        ids = np.concatenate(batches).reshape(-1, FEATURES)
        data.append((ids, np.random.default_rng(0).normal(size=len(ids)).astype("float32")))
    print("| option | 40k rows, ms | 4M rows, ms | ratio |\n| --- | --- | --- | --- |")
    for name, (optimizer, options) in OPTIONS.items():
        runs = [(build(rows, optimizer(), **options), StepTimes()) for rows in SIZES]
        for _ in range(ROUNDS + 1):
            for (model, times), (ids, labels) in zip(runs, data, strict=True):
                model.fit(ids, labels, BATCH, shuffle=False, verbose=0, callbacks=[times])
        small, large = (statistics.median(times.means[1:]) for _, times in runs)
        print(f"| {name} | {small:.2f} | {large:.2f} | {large / small:.2f} |", flush=True)
        del runs, model, times
        keras.utils.clear_session()


if __name__ == "__main__":
    main()
