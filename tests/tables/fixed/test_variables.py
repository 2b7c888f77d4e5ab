"""What Keras and TensorFlow get when they take a table's variables for arrays."""

import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse
from tf_sparse import DistEmbedding, DistEmbeddingCollection, DynamicEmbedding, SparseSGD, Table
from tf_sparse.tables.fixed.shard import FixedShard

TABLE = np.arange(12, dtype="float32").reshape(6, 2)
IDS = tf.constant([1, 2], tf.int64)
BAGS = tf.RaggedTensor.from_row_lengths(IDS, [1, 1])


def dynamic():
    layer = DynamicEmbedding(6, 2)
    layer.set_rows(np.arange(6), TABLE)
    return layer


def stacked():
    layer = DistEmbeddingCollection({"a": Table(3, 2), "b": Table(6, 2, weights=TABLE)})
    layer.build()
    return layer


# Each takes the list of a layer's variables, and should give the rows of `IDS`.
PICKS = {
    "gather": lambda w: tf.gather(w[0], IDS),
    "ragged gather": lambda w: tf.gather(w[0], BAGS).values,
    "gather_nd": lambda w: tf.gather_nd(w[0], IDS[:, None]),
    "index": lambda w: w[0][1:3],
    "slice": lambda w: tf.slice(w[0], [1, 0], [2, 2]),
    "strided_slice": lambda w: tf.strided_slice(w[0], [1, 0], [3, 2]),
    "concat": lambda w: tf.concat(w, 0)[1:3],
    "segments": lambda w: tf.sparse.segment_sum(w[0], IDS, [0, 1]),
    "lookup": lambda w: tf.nn.embedding_lookup(w[0], IDS),
    "lookup in list": lambda w: tf.nn.embedding_lookup(w, IDS),
    "lookup by mod": lambda w: tf.compat.v1.nn.embedding_lookup(w, IDS),
    "ragged lookup": lambda w: tf.nn.embedding_lookup(w, BAGS).values,
    "sparse lookup": lambda w: tf.nn.embedding_lookup_sparse(w, BAGS.to_sparse(), None),
    "safe lookup": lambda w: tf.nn.safe_embedding_lookup_sparse(w, BAGS.to_sparse()),
    "take": lambda w: keras.ops.take(w[0], IDS, 0),
    "take_along_axis": lambda w: keras.ops.take_along_axis(w[0], IDS[:, None], 0),
    "einsum": lambda w: keras.ops.einsum("iv,vd->id", tf.one_hot(IDS, w[0].shape[0]), w[0]),
    "concatenate": lambda w: keras.ops.concatenate(w)[1:3],
}


@pytest.mark.parametrize("pick", PICKS.values(), ids=PICKS)
def test_rows_are_picked_by_id_or_refused(pick):
    np.testing.assert_array_equal(pick(DistEmbedding(6, 2, weights=TABLE).weights), TABLE[1:3])
    for layer, cause in [
        (dynamic(), "dynamic table"),
        (stacked(), "holds several tables"),
        (DistEmbedding(6, 2, weights=TABLE, num_shards=2), "holds one shard"),
        (DistEmbedding(6, 2, weights=TABLE, partition=[1]), "holds one shard"),
    ]:
        with pytest.raises(ValueError, match=f"{cause}.*get_rows"):
            pick(layer.weights)


def test_a_traced_lookup_in_shards_is_refused():
    weights = DistEmbedding(6, 2, weights=TABLE, num_shards=2).weights
    with pytest.raises(ValueError, match="`embedding_lookup` on its variable"):
        tf.function(lambda: tf.nn.embedding_lookup(weights, IDS), autograph=False)()


def test_shards_may_still_be_summed():
    weights = DistEmbedding(6, 2, weights=TABLE, num_shards=2).weights
    assert sum(tf.reduce_sum(w) for w in weights) == TABLE.sum()


@pytest.mark.parametrize("unwrap", [lambda w: w, lambda w: w.value], ids=["keras", "value"])
@pytest.mark.parametrize(
    "use",
    [
        tf.convert_to_tensor,
        tf.reduce_sum,
        keras.ops.mean,
        np.array,
        lambda w: w.numpy(),
        lambda w: w[1],
        lambda w: 2 * w,
        lambda w: -w,
        lambda w: tf.ones([1, 6]) @ w,
        lambda w: tf.nn.embedding_lookup(w, IDS),
        lambda w: tf.gather_nd(w, IDS[:, None]),
        lambda w: w.assign(TABLE),
        lambda w: w.assign_add(TABLE),
        lambda w: getattr(w, "_value", w).scatter_add(tf.IndexedSlices(TABLE[:2], IDS)),
    ],
)
def test_a_dynamic_tables_variable_can_be_neither_read_nor_written(unwrap, use):
    layer = dynamic()
    with pytest.raises(ValueError, match=r"dynamic table.*get_rows"):
        use(unwrap(layer.weights[0]))
    np.testing.assert_array_equal(layer.get_rows(np.arange(6)), TABLE)


@pytest.mark.parametrize("traced", [False, True])
def test_a_dynamic_tables_value_still_serves_tapes_and_optimizers(traced):
    layer, optimizer = dynamic(), SparseSGD(1.0)
    optimizer.build(layer.weights)
    values = [weight.value for weight in layer.weights]

    def step():
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            found = layer(IDS, training=True)
        optimizer.apply(tape.gradient(found, values), values)

    (tf.function(step, autograph=False) if traced else step)()
    np.testing.assert_array_equal(layer.get_rows(IDS), TABLE[1:3] - 1)


def test_no_optimizer_takes_the_keys_of_a_watched_variable_for_its_rows():
    layer = DynamicEmbedding(9, 1, "zeros")
    with tf.GradientTape() as tape:
        found = layer([5])
    variables = tape.watched_variables()
    gradients = tape.gradient(found, variables)
    with pytest.raises(ValueError, match=r"tf\.Variable behind .* a dynamic table"):
        keras.optimizers.SGD().apply(gradients, variables)
    SparseSGD(1.0).apply(gradients, variables)
    assert layer.get_rows(5) == -1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_histogram_covers_the_held_rows(tmp_path, dtype):
    keys = keras.Input((), dtype="int64")
    layer = DynamicEmbedding(1000, 2, name="shops", table_dtype=dtype)
    board = keras.callbacks.TensorBoard(tmp_path, 1, write_graph=False, write_images=True)
    board.set_model(keras.Model(keys, layer(keys)))
    board.on_epoch_end(0)
    layer.set_rows([-5, 900, 2**40], TABLE[3:])
    board.on_epoch_end(1)
    board.on_train_end()
    (file,) = (tmp_path / "train").iterdir()
    events = tf.compat.v1.train.summary_iterator(str(file))
    values = [value for event in events for value in event.summary.value]
    empty, held = (tf.make_ndarray(v.tensor) for v in values if v.tag.endswith("histogram"))
    assert (empty[:, 2].sum(), held[:, 2].sum(), held[0, 0], held[-1, 1]) == (0, 6, 6, 11)


def model_of(layer):
    ids = keras.Input((), dtype="int64")
    is_collection = isinstance(layer, DistEmbeddingCollection)
    return keras.Model(ids, layer({"b": ids})["b"] if is_collection else layer(ids))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: DistEmbedding(6, 2, num_shards=2), "is sharded.*.keras"),
        (lambda: DistEmbeddingCollection({"b": Table(6, 2, num_shards=2)}), "is sharded"),
        (lambda: DistEmbedding(6, 2, table_dtype="bfloat16"), "is bfloat16"),
        (dynamic, "dynamic table"),
    ],
)
def test_a_legacy_file_that_would_not_load_is_refused(tmp_path, make, cause):
    with pytest.raises(ValueError, match=cause):
        model_of(make()).save(tmp_path / "m.h5")


@pytest.mark.parametrize("make", [stacked, lambda: DistEmbedding(6, 2, table_dtype="float16")])
def test_any_other_legacy_file_loads(tmp_path, make):
    model, again = model_of(make()), model_of(make())
    model.save(tmp_path / "m.h5")
    again.load_weights(tmp_path / "m.h5")
    for copy in (again, keras.saving.load_model(tmp_path / "m.h5")):
        np.testing.assert_array_equal(copy.get_weights()[0], model.get_weights()[0], strict=True)


def step(layer, optimizer):
    with tf.GradientTape() as tape:
        found = layer(IDS)
    optimizer.apply(tape.gradient(found, layer.weights), layer.weights)


@pytest.mark.parametrize(
    "options", [{"table_dtype": "bfloat16"}, {"table_dtype": "float16"}, {"dtype": "bfloat16"}]
)
def test_what_would_lose_a_half_tables_updates_is_refused(options):
    layer = DistEmbedding(6, 2, weights=TABLE, **options)
    adam = keras.optimizers.Adam()
    adam.build(layer.weights)  # as loading a file does
    for action in (
        lambda: step(layer, adam),
        lambda: step(layer, keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1.0)),
        lambda: layer.embeddings.assign_add(TABLE),
        lambda: layer.embeddings.assign_sub(TABLE),
    ):
        with pytest.raises(ValueError, match=r"(?s)would lose small updates.*tf_sparse\.Sparse"):
            action()
    np.testing.assert_array_equal(layer.get_table().astype("float32"), TABLE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_early_stopping_restores_a_half_table_bit_for_bit(dtype):
    layer = DistEmbedding(6, 2, table_dtype=dtype, num_shards=2)
    stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True, mode="min")
    stopping.set_model(model_of(layer))
    best = layer.get_table()
    stopping.on_epoch_end(0, {"loss": 1.0})
    step(layer, SparseSGD(1.0))
    stopping.on_train_end()
    assert layer.get_table().tobytes() == best.tobytes()


def test_set_weights_checks_every_shard_before_it_writes_one():
    layer = DistEmbedding(6, 2, weights=TABLE, num_shards=2, table_dtype="float16")
    first, second = (values.astype("float32") + 1 for values in layer.get_weights())
    for bad, message in [(second * 1e5, "too large for float16"), (first, "holds the rows")]:
        with pytest.raises(ValueError, match=message):
            layer.set_weights([first, bad])
    with pytest.raises(ValueError, match="holds the rows"):
        layer.weights[0].assign(layer.weights[1])
    np.testing.assert_array_equal(layer.get_table(), TABLE)


def after_each(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (original(*args), action())[0])


@pytest.mark.parametrize("way", ["set_weights", "checkpoint"])
def test_ctrl_c_waits_for_the_last_shard(tmp_path, monkeypatch, way):
    source, layer = (DistEmbedding(6, 2, weights=w, num_shards=3) for w in (TABLE, 0 * TABLE))
    weights, path = source.get_weights(), tf.train.Checkpoint(source).write(tmp_path / "c")
    after_each(monkeypatch, tf_sparse.ops.rows, "write", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        layer.set_weights(weights) if way == "set_weights" else tf.train.Checkpoint(layer).read(
            path
        )
    np.testing.assert_array_equal(layer.get_table(), TABLE)


def test_a_half_written_table_is_not_saved_until_it_is_replaced(tmp_path, monkeypatch):
    layer = DistEmbedding(6, 2, weights=TABLE, num_shards=2)
    weights = layer.get_weights()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        after_each(patch, tf_sparse.ops.rows, "write", lambda: 1 / 0)
        layer.set_weights(weights)
    layer.weights[0].assign(weights[0])
    for save in (layer.get_weights, lambda: tf.train.Checkpoint(layer).write(tmp_path / "c")):
        with pytest.raises((ValueError, RuntimeError), match="set_weights"):
            save()
    layer.set_weights(weights)
    np.testing.assert_array_equal(layer.get_weights(), weights)


def test_get_weights_reads_all_shards_between_the_same_two_steps(monkeypatch):
    layer = DistEmbedding(6, 2, weights=TABLE, num_shards=2)
    after_each(monkeypatch, FixedShard, "numpy", lambda: step(layer, SparseSGD(1.0)))
    np.testing.assert_array_equal(layer.get_weights(), [TABLE[::2], TABLE[1::2]])


def test_set_weights_brings_a_moving_average_up_to_date():
    def final(layer, kind):
        layer.build(None)
        optimizer = kind(1.0, use_ema=True, ema_momentum=0.5)
        for ids, times in (([0], 2), ([1], 3), (None, 1), ([1], 1)):
            for _ in range(times):
                if ids is None:
                    layer.set_weights([TABLE])
                    continue
                optimizer.apply(
                    [tf.IndexedSlices(tf.ones([1, 2]), tf.constant(ids))], layer.weights
                )
        optimizer.finalize_variable_values(layer.weights)
        return layer.get_weights()[0]

    stock = final(keras.layers.Embedding(6, 2, "zeros"), keras.optimizers.SGD)
    np.testing.assert_allclose(final(DistEmbedding(6, 2, "zeros"), SparseSGD), stock, atol=1e-6)


def test_a_stock_optimizer_is_noted_by_its_wrapper_once_it_applies():
    layer = DistEmbedding(6, 2, weights=TABLE)
    idle, wrapper = (
        keras.optimizers.SGD(),
        keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
    )
    idle.build(layer.weights)
    step(layer, wrapper)
    assert list(layer.embeddings.storage.optimizers) == [wrapper]
