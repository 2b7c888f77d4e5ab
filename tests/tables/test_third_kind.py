"""A kind of table that the package has never heard of trains, saves, loads and exports.

It folds any int64 onto its rows, and keeps those in reverse order within each shard. So whatever
took a local id for a row, without asking the storage, would get the wrong one.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import predict, update
from helpers import mirrored
from session import Session

import tf_sparse
from tf_sparse.ops import checks
from tf_sparse.tables.keras_store import Entries
from tf_sparse.tables.partition import Partition
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.span import Span
from tf_sparse.tables.storage import FlatIds, Storage
from tf_sparse.tables.table import TableOptions

SIZES, WIDTH = {"small": 5, "large": 7}, 3
IDS = np.int64([0, 3, -1, 2**40 + 1, 12, 3, 3, 8])


def initial_rows(ids):
    return np.sin(ids[:, None] * WIDTH + np.arange(WIDTH), dtype=np.float32)


class FoldedEntries(Entries):
    def read(self):
        return [span.read(range(span.shape[0])) for span in self.spans]

    def checked(self, arrays, visit):
        return lambda: self.spans[0].write_rows(range(len(arrays[0])), arrays[0])


class FoldedSpan(Span):
    def start(self, processes):
        self.reset(np.arange(self.shape[0]))

    def reset(self, ids):
        self.write_ids(ids, initial_rows(ids))

    def checked_ids(self, ids):
        return np.asarray(ids, np.int64) % self.shape[0]

    def local_rows(self, ids):
        shards, local = map(np.asarray, self.storage.layout.locate(self.stack_ids(ids)))
        for shard, variable in self.storage.variables.items():
            if (held := shards == shard).any():
                yield variable, self.storage.rows_of(shard, local[held]).numpy(), held

    def local_pieces(self):
        return (found[:2] for found in self.local_rows(np.arange(self.shape[0])))

    def entries(self, name):
        return FoldedEntries([name], [self])


class FoldedStorage(Storage):
    shard_class = Shard

    def _allocate(self, shape, trainable):
        return tf.Variable(tf.zeros(shape, self.dtype), trainable=trainable)

    def new_state(self, name, row_shape, dtype, value):
        state = FoldedStorage(name, self.tables, self.layout, row_shape, dtype, self.devices)
        for span in state.spans():
            span.fill(value)
        return state

    def span(self, table_index):
        return FoldedSpan(self, table_index, self.tables[table_index].size)

    def flatten(self, ids, size, options, name, mode):
        return FlatIds(tf.cast(tf.reshape(ids, [-1]), tf.int64) % size, None, None, [])

    def stack_ids(self, ids, table_index):
        return ids + self.layout.starts[table_index]

    def shard_of(self, ids, reader):
        return self.layout.locate(ids)[0]

    def local_ids(self, ids, shard):
        return self.layout.locate(ids)[1]

    def rows_of(self, shard, ids):
        pivots = np.int64([2 * run.start + len(run.rows) - 1 for run in self.layout.runs(shard)])
        return tf.gather(pivots, self.layout.section_of(shard, ids)) - tf.cast(ids, tf.int64)

    def read(self, shard, ids, training, marks, mode):
        return tf.gather(shard.variable, self.rows_of(shard.index, ids))

    def as_slices(self, gradient, shard):
        return checks.standardize(gradient, tf.TensorShape(self.shape), self.path)

    def demand(self, by_shard):
        return None

    def resolve(self, shard, rows, demand, ends):
        gradient, occurrences = rows
        return tf.IndexedSlices(gradient.values, self.rows_of(shard, gradient.indices)), occurrences


class FoldedTable(TableOptions):
    storage_class = FoldedStorage
    size_option = "modulus"

    def __init__(self, modulus, output_dim, track_changes=False, **options):
        super().__init__(output_dim, **options)
        self.modulus, self.track_changes = modulus, track_changes

    def partition_over(self, holders):
        return Partition(self.modulus, self.num_shards or holders)


def model_of(tables, **optimizer_options):
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in tables}
    model = keras.Model(inputs, tf_sparse.DistEmbeddingCollection(tables, name="tables")(inputs))
    model.compile(tf_sparse.SparseAdam(0.1, **optimizer_options), dict.fromkeys(tables, "mse"))
    return model


def folded(optimizer_options=(), **options):
    tables = {name: FoldedTable(size, WIDTH, **options) for name, size in SIZES.items()}
    return model_of(tables, **dict(optimizer_options))


def twin(optimizer_options=()):
    """Returns the same model on ordinary tables, whose caller must fold the ids."""
    tables = {
        name: tf_sparse.Table(size, WIDTH, weights=initial_rows(np.arange(size)))
        for name, size in SIZES.items()
    }
    return model_of(tables, **dict(optimizer_options))


def train(model, folds=False):
    ids = {name: IDS % size if folds else IDS for name, size in SIZES.items()}
    targets = dict.fromkeys(
        SIZES, np.float32(np.cos(np.arange(len(IDS) * WIDTH))).reshape(-1, WIDTH)
    )
    model.fit(ids, targets, batch_size=4, shuffle=False, verbose=0)
    return model


def rows_of(model):
    layer = model.get_layer("tables")
    return np.concatenate([layer.get_rows(name, np.arange(size)) for name, size in SIZES.items()])


@pytest.mark.parametrize(
    ("shards", "options"), [(1, {}), (2, {"clipnorm": 0.1, "duplicates": "mean"})], ids=str
)
def test_it_trains_as_an_ordinary_table_does(shards, options):
    model, ordinary = folded(options, num_shards=shards), twin(options)
    before = rows_of(model)
    np.testing.assert_allclose(rows_of(train(model)), rows_of(train(ordinary, True)), 0, 1e-6)
    assert np.abs(rows_of(model) - before).max() > 0.1


def test_it_trains_under_a_strategy():
    with mirrored(2).scope():
        model = folded(num_shards=2)
    np.testing.assert_allclose(rows_of(train(model)), rows_of(train(twin(), True)), 0, 1e-6)


def through_a_checkpoint(model, folder):
    tf_sparse.save_checkpoint(model, folder)
    tf_sparse.load_checkpoint(loaded := folded(num_shards=3), folder)
    return loaded


def through_a_keras_file(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


@pytest.mark.parametrize("reload", [through_a_checkpoint, through_a_keras_file])
def test_training_resumes_from_a_file(tmp_path, reload):
    model = train(folded(num_shards=2))
    loaded = reload(model, tmp_path)
    np.testing.assert_array_equal(rows_of(loaded), rows_of(model))
    np.testing.assert_array_equal(rows_of(train(loaded)), rows_of(train(model)))


def assert_serves(server, layer):
    answers = predict(server, dict.fromkeys(SIZES, IDS))
    for name in SIZES:
        np.testing.assert_array_equal(answers[name], layer.get_rows(name, IDS))


@pytest.mark.parametrize("shards", [1, 2])
def test_it_is_exported_and_updated(tmp_path, shards):
    model = folded(num_shards=shards)
    layer = model.get_layer("tables")
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    server = Session(tmp_path / "export")
    assert_serves(server, layer)
    layer.set_rows("large", np.arange(7), np.arange(7 * WIDTH).reshape(7, WIDTH))
    tf_sparse.export_changes(model, tmp_path / "1.npz")
    update(server, tmp_path / "1.npz")
    assert_serves(server, layer)
    assert layer.get_rows("large", [-1]).tolist() == [[18, 19, 20]]


def test_what_it_does_not_offer_is_refused_by_name(tmp_path):
    model = folded(track_changes=True)
    with pytest.raises(NotImplementedError, match=r"(small|large)' is a kind of table that cannot"):
        tf_sparse.export(model, tmp_path / "export", updatable=True)
    assert not (tmp_path / "export").exists()
    with pytest.raises(ValueError, match="'small' is a kind of table that does not work with `get"):
        model.get_layer("tables").get_table("small")
    with pytest.raises(ValueError, match="does not work with `get_weights`"):
        model.get_weights()
