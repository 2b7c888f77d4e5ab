"""Models with every kind of table and optimizer option, for the stand-in and benchmarks/gpu."""

import keras
import numpy as np

from tf_sparse import (
    DistEmbedding,
    DistEmbeddingCollection,
    DynamicEmbedding,
    DynamicTable,
    LossScaleOptimizer,
    SparseAdagrad,
    SparseAdam,
    SparseFtrl,
    SparseSGD,
    Table,
    load_checkpoint,
    save_checkpoint,
)

ROWS, WIDTH, BATCH, STEPS = 30_000, 4, 8, 6

# Each gives the layer's class, or that of a collection's two tables, and its options.
KINDS = {
    "plain": (DistEmbedding, {}),
    "sharded": (DistEmbedding, {"num_shards": 3, "learning_rate_scale": 0.5}),
    "zeros": (DistEmbedding, {"out_of_range": "zeros", "embeddings_regularizer": "l2"}),
    "padded": (DistEmbedding, {"mask_zero": True}),
    "bags": (DistEmbedding, {"combiner": "mean", "mask_zero": True}),
    "sharded_bags": (DistEmbedding, {"combiner": "sum", "partition": [9, 20_000]}),
    "half": (DistEmbedding, {"table_dtype": "bfloat16"}),
    "double": (DistEmbedding, {"dtype": "float64"}),
    "constrained": (DistEmbedding, {"embeddings_constraint": "non_neg"}),
    "host": (DistEmbedding, {"placement": "host"}),
    "host_bags": (DistEmbedding, {"placement": "host", "combiner": "sqrtn"}),
    "scored": (DistEmbedding, {"mask_zero": True}),
    "sharded_scored": (DistEmbedding, {"num_shards": 2}),
    "joined": (Table, {"combiner": "mean"}),
    "collection": (Table, {"combiner": "sum"}),
    "replicated": (Table, {"sharding": "replicated"}),
    "dynamic": (DynamicEmbedding, {}),
    "dynamic_collection": (DynamicTable, {"combiner": "mean"}),
    "dynamic_on_gpu": (DynamicEmbedding, {"placement": "auto"}),
    "dynamic_collection_on_gpu": (DynamicTable, {"placement": "auto", "combiner": "mean"}),
}
FIXED_KINDS = [kind for kind in KINDS if not kind.startswith("dynamic")]


def _schedule():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)


OPTIONS = {
    "adam": lambda: SparseAdam(0.02),
    "per_row": lambda: SparseAdam(0.02, amsgrad=True, bias_correction="per_row", l2=0.1),
    "row_wise": lambda: SparseAdagrad(_schedule(), row_wise=True, duplicates="mean"),
    "momentum": lambda: SparseSGD(0.02, 0.5, True, weight_decay=0.1, loss_scale_factor=8),
    "ftrl": lambda: SparseFtrl(0.1, l1_regularization_strength=0.01),
    "clipnorm": lambda: SparseSGD(0.1, clipnorm=0.1),
    "clipvalue": lambda: SparseSGD(0.1, clipvalue=0.01),
    "global_clipnorm": lambda: SparseSGD(0.1, global_clipnorm=0.1),
    "ema": lambda: SparseSGD(0.1, use_ema=True, ema_momentum=0.5),
    "ema_overwrite": lambda: SparseSGD(0.1, use_ema=True, ema_overwrite_frequency=2),
    "accumulation": lambda: SparseAdagrad(0.1, gradient_accumulation_steps=2),
    "skipping": lambda: SparseSGD(0.1, skip_non_finite=True),
    "loss_scale": lambda: LossScaleOptimizer(SparseSGD(0.1)),
}
WITH_INTEGER_STATE = {"per_row", "ema", "ema_overwrite", "accumulation"}


def _looked_up(kind, ids, layer_options):
    make, options = KINDS[kind]
    shape = ROWS, WIDTH, keras.initializers.RandomUniform(-0.5, 0.5, seed=len(kind))
    if make not in (Table, DynamicTable):
        layer = make(*shape, name=kind, **options, **layer_options)
        return [layer(ids, queries=layer(ids[:, 1])) if kind.endswith("scored") else layer(ids)]
    tables = {name: make(*shape, **options) for name in "ab"}
    if kind == "joined":
        layer = DistEmbeddingCollection(tables, output="concat", name=kind, **layer_options)
        return [layer(ids[:, 1:])]
    layer = DistEmbeddingCollection(tables, name=kind, **layer_options)
    return list(layer(dict.fromkeys("ab", ids)).values())


def build(kinds, optimizer, **layer_options):
    ids = keras.Input((3,), dtype="int64")
    found = [
        keras.layers.Flatten()(rows)
        for kind in kinds
        for rows in _looked_up(kind, ids, layer_options)
    ]
    head = keras.layers.Dense(
        1, kernel_initializer=keras.initializers.GlorotUniform(1), name="head"
    )
    model = keras.Model(ids, head(keras.layers.Concatenate()(found)))
    model.compile(optimizer, "mse", jit_compile=False)  # the stand-in has no XLA
    return model


def data():
    random = np.random.default_rng(0)
    ids = random.zipf(1.3, (STEPS * BATCH, 3)) * 7919 % ROWS
    ids[::5, 0] = 0
    return ids, random.normal(size=(len(ids), 1)).astype("float32")


def fit(model, **options):
    return model.fit(*data(), BATCH, verbose=0, shuffle=False, **options)


def contents(model):
    """Returns the head's weights, and each table's rows for the data's ids and for some others."""
    ids, arrays = np.append(data()[0], [1, ROWS - 1]), model.get_layer("head").get_weights()
    for layer in (layer for layer in model.layers if layer.name in KINDS):
        is_collection = isinstance(layer, DistEmbeddingCollection)
        arrays += [layer.get_rows(t, ids) for t in "ab"] if is_collection else [layer.get_rows(ids)]
    return [np.asarray(array, "float64") for array in arrays]


def outcome(model):
    return [*contents(model), model.evaluate(*data(), BATCH, verbose=0)]


def by_checkpoint(model, fresh, folder):
    save_checkpoint(model, folder / "checkpoint", verbose=False)
    load_checkpoint(copy := fresh(), folder / "checkpoint", verbose=False)
    return copy


def by_keras_file(model, fresh, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def by_weights_file(model, fresh, folder):
    model.save_weights(folder / "model.weights.h5")
    (copy := fresh()).load_weights(folder / "model.weights.h5")
    return copy
