import keras
import numpy as np
import pytest
import tensorflow as tf

from tf_sparse.compat.keras import stores

probes = pytest.mark.probes
Dense = keras.layers.Dense


class Other(keras.Layer):
    """Keeps what `question` says of the store that it is saved to or loaded from."""

    def __init__(self, question=lambda store: None):
        super().__init__()
        self.question = question

    def call(self, x):
        return x

    def save_own_variables(self, store):
        store["0"] = 0.0
        self.answer = self.question(store)

    def load_own_variables(self, store):
        self.answer = self.question(store)


def model_of(*layers):
    return keras.Sequential([keras.Input((1,)), *layers])


def describe(store):
    entry = stores.Entry(store, Other)
    return entry.is_missing_but_saved_as(Dense), entry.has_saved_siblings()


@probes("Entry", "Entry.is_missing_but_saved_as", "Entry.has_saved_siblings")
@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (lambda: [Dense(1), Dense(1)], [(True, False), (True, False)]),
        (lambda: [Other(), Dense(1)], [(False, True), (True, True)]),
        (lambda: [keras.layers.LayerNormalization()], [(False, False), (False, False)]),
    ],
)
def test_an_entry_knows_what_the_file_has_in_its_place(tmp_path, saved, expected):
    model_of(*saved()).save_weights(path := tmp_path / "a.weights.h5")
    (model := model_of(Other(describe), Other(describe))).load_weights(path)
    assert [layer.answer for layer in model.layers] == expected
    assert not stores.Entry({}, Other).is_missing_but_saved_as(Dense)


@probes("Entry.saved_as")
@pytest.mark.parametrize(("name", "size"), [("a.weights.h5", None), ("a.weights.json", 1)])
def test_the_entry_of_another_class_with_the_same_number_is_read(tmp_path, name, size):
    def read(store):
        return stores.Entry(store, Other).saved_as(Dense)["0"].shape

    model_of(Dense(2), Dense(3)).save_weights(tmp_path / name, max_shard_size=size)
    (model := model_of(Other(read), Other(read))).load_weights(tmp_path / name)
    assert [layer.answer for layer in model.layers] == [(1, 2), (2, 3)]


@probes("saved_name")
def test_the_file_names_the_layer_that_wrote_an_entry(tmp_path):
    model_of(writer := Other()).save_weights(path := tmp_path / "a.weights.h5")
    model_of(reader := Other(stores.saved_name)).load_weights(path)
    assert reader.answer == writer.name != reader.name
    assert stores.saved_name({}) == ""


@probes("restore_number")
def test_each_restore_has_one_number(tmp_path):
    variables = [keras.Variable(1.0), keras.Variable(2.0)]
    checkpoint = tf.train.Checkpoint(variables=variables)
    path, numbers = checkpoint.write(str(tmp_path / "a")), []
    for _ in range(2):
        checkpoint.read(path)
        numbers += map(stores.restore_number, variables)
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]


@probes("on_last_close")
@pytest.mark.parametrize(
    ("name", "size"), [("a.weights.h5", None), ("a.weights.json", 1000 / 2**30)]
)
def test_a_store_tells_once_when_its_last_file_is_closed(tmp_path, name, size):
    """A sharded store also closes itself whenever it goes on to another file."""
    events = []
    first = Other(lambda store: stores.on_last_close(store, lambda: events.append("closed")))
    last = Other(lambda store: events.append("last layer"))
    model = model_of(first, Dense(100), Dense(1), Dense(100), last)
    model.save_weights(tmp_path / name, max_shard_size=size)
    assert (len(list(tmp_path.glob("*.h5"))) > 1) == bool(size)
    assert events == ["last layer", "closed"]
    model.load_weights(tmp_path / name)
    assert events == ["last layer", "closed"] * 2


@probes("read_without_copy")
def test_a_variable_that_has_been_gathered_from_is_read_without_a_copy():
    def address(tensor):
        return np.asarray(memoryview(tensor)).ctypes.data

    variable = tf.Variable(tf.range(64.0))
    variable.sparse_read([0])  # from which on `read_value` copies
    copies = [variable.read_value() for _ in range(2)]
    reads = [stores.read_without_copy(variable) for _ in range(2)]
    assert len(set(map(address, copies))) == 2 and len(set(map(address, reads))) == 1
    np.testing.assert_array_equal(reads[0], range(64))
