from collections import OrderedDict

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import predict, update
from session import Session

import tf_sparse
from tf_sparse import DistEmbedding, Table


def inputs_of(server, signature):
    return sorted(server.signatures[signature].inputs)


def served(model, folder, **options):
    tf_sparse.export(model, folder, **options)
    return Session(folder)


def exported(model, folder, **options):
    tf_sparse.export(model, folder, **options)
    return tf.saved_model.load(folder)


def test_predict_names_inputs_by_feature_and_the_default_keeps_its_names(tmp_path):
    inputs = {
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
        "2 tags!": keras.Input((4,), dtype="int64", sparse=True, name="2 tags!"),
    }
    table = DistEmbedding(9, 2, combiner="sum", weights=np.arange(18.0).reshape(9, 2))
    model = keras.Model(inputs, table(inputs["history"]) + 100 * table(inputs["2 tags!"]))
    server = served(model, tmp_path)
    assert inputs_of(server, "serving_default") == [
        f"inputs_0{suffix}" for suffix in ("", "_1", "_2", "_3", "_4")
    ]
    request = {
        "history_values": np.int64([1, 2]),
        "history_row_splits": np.int64([0, 0, 2]),
        "input_2_tags__indices": np.int64([[0, 3]]),
        "input_2_tags__values": np.int64([4]),
        "input_2_tags__dense_shape": np.int64([2, 4]),
    }
    np.testing.assert_equal(predict(server, request), {"output_0": [[800, 900], [6, 8]]})


def test_inputs_without_a_dict_go_by_their_own_names(tmp_path):
    inputs = [keras.Input((), dtype="int64", name=name) for name in ("user", "item")]
    table = DistEmbedding(9, 2)
    server = served(keras.Model(inputs, table(inputs[0]) - table(inputs[1])), tmp_path)
    assert inputs_of(server, "predict") == inputs_of(server, "serving_default") == ["item", "user"]
    answer = predict(server, {"user": np.int64([1]), "item": np.int64([2])})["output_0"]
    np.testing.assert_array_equal(answer, table.get_rows([1]) - table.get_rows([2]))


def test_an_ordered_dict_and_reserved_words_keep_their_features(tmp_path):
    names = ["user", "self", "class", "bag"]
    inputs = OrderedDict((name, keras.Input((), dtype="int64")) for name in names[:3])
    inputs["bag"] = keras.Input((None,), dtype="int64", ragged=True)
    table = DistEmbedding(9, 1, combiner="sum", weights=np.arange(9.0)[:, None])
    digits = [10**place * table(inputs[name]) for place, name in enumerate(names)]
    server = served(keras.Model(inputs, keras.layers.Add()(digits)), tmp_path)
    request = {
        "user": [1],
        "self_": [2],
        "class_": [3],
        "bag_values": [4],
        "bag_row_splits": [0, 1],
    }
    answer = predict(server, {name: np.int64(values) for name, values in request.items()})
    assert answer["output_0"].tolist() == [[4321]]


def test_any_name_of_an_input_works_and_a_plain_one_keeps_its_feature(tmp_path):
    names = {"user id": "user_id_", "user_id": "user_id", "Class": "Class_", "größe": "gr__e"}
    inputs = [keras.Input((), dtype="int64", name=name) for name in names]
    table = DistEmbedding(9, 1, weights=np.arange(9.0)[:, None])
    digits = [10**place * table(ids) for place, ids in enumerate(inputs)]
    server = served(keras.Model(inputs, keras.layers.Add()(digits)), tmp_path)
    request = {name: np.int64([digit]) for digit, name in enumerate(names.values(), 1)}
    assert predict(server, request)["output_0"].tolist() == [[4321]]


def test_an_endpoint_may_look_up_in_advance_and_leaves_the_layer_untied(tmp_path):
    ids, table = keras.Input((), dtype="int64"), DistEmbedding(9, 4, num_shards=2)
    model, cache = keras.Model(ids, table(ids)), []

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def both(hidden):
        with tf.init_scope():
            cache.append(table(tf.range(9)))
        return [tf.matmul(hidden, cache[0], transpose_b=True), table(hidden, reverse=True)]

    loaded = exported(model, tmp_path, endpoints={"both": both})
    for scores in loaded.both(tf.eye(4)):
        np.testing.assert_array_equal(scores, table.get_table().T)
    model.compile(tf_sparse.SparseSGD(duplicates="mean"), "mse")  # which refuses a tied table
    model.train_on_batch(np.int64([1]), np.ones((1, 4)))


def towers():
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "item")}
    users = tf_sparse.DynamicEmbedding(100, 16, name="users")
    items = DistEmbedding(30, 16, num_shards=2, track_changes=True, name="items")
    query = keras.layers.Dense(16)(users(inputs["user"]))
    users.set_rows([7, 2**40], np.random.default_rng(0).normal(size=(2, 16)))
    model = keras.Model(inputs, keras.layers.Dot(1)([query, items(inputs["item"])]))
    return model, keras.Model(inputs["user"], query), items


def test_endpoints_share_the_exported_tables_and_their_updates(tmp_path):
    model, tower, items = towers()
    vocabulary = keras.layers.StringLookup(vocabulary=["x", "y"])  # not a part of the model

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
    def top_k(user):
        return {"items": tf.math.top_k(items(tower(user), reverse=True), 3).indices}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def parsed(examples):
        spec = {"user": tf.io.FixedLenFeature([], tf.int64)}
        found = tf.io.parse_example(examples, {**spec, "item": tf.io.FixedLenFeature([], "string")})
        return model({"user": found["user"], "item": vocabulary(found["item"])})

    users = np.int64([7, 2**40])
    before = top_k(users)["items"]  # a trace in our ops, which the export must not use
    endpoints = {"top_k": top_k, "parsed": parsed}
    loaded = exported(model, tmp_path / "export", endpoints=endpoints, updatable=True)
    np.testing.assert_array_equal(loaded.top_k(users)["items"], before)
    np.testing.assert_array_equal(top_k(users)["items"], before)

    items.set_rows([2], 100 * tower(users[:1]))
    tf_sparse.export_changes(model, tmp_path / "1.npz")
    update(loaded, tmp_path / "1.npz")
    assert predict(loaded, {"user": users}, "top_k")["items"][0, 0] == 2
    example = tf.train.Example()
    example.features.feature["user"].int64_list.value.append(7)
    example.features.feature["item"].bytes_list.value.append(b"y")
    answer = predict(loaded, {"examples": [example.SerializeToString()]}, "parsed")
    expected = model({"user": users[:1], "item": np.int64([2])})
    np.testing.assert_allclose(answer["output_0"], expected, rtol=1e-6)

    again = exported(model, tmp_path / "again", endpoints=endpoints, table_dtype="int8")
    assert again.top_k(users)["items"][0, 0] == 2


def test_a_nested_function_is_traced_for_each_export(tmp_path):
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = DistEmbedding(5, 8, "zeros", num_shards=2, combiner="sum")

        @tf.function
        def find(self, ids):
            return self.table(ids) if tf.size(ids) > 0 else tf.zeros([0, 8])

        def call(self, ids):
            return self.find(ids)

    model, ids, spec = Nested(), np.int64([[3]]), tf.TensorSpec([None, 1], tf.int64)
    model.table.build()
    for value in (1, 2):
        model.table.set_rows([3], np.full((1, 8), value))
        assert tf.function(model).get_concrete_function(spec)(ids)[0, 0] == value
        loaded = exported(model, tmp_path / str(value), input_signature=[spec])
        assert loaded.serve(ids)[0, 0] == value


def test_bad_endpoints_are_refused(tmp_path):
    model, tower, _ = towers()
    good = tf.function(lambda user: tower(user), [tf.TensorSpec([None], tf.int64)])
    for endpoints, error, message in [
        ([good], TypeError, "must be a dict"),
        ({"update": good}, ValueError, "uses the name 'update' itself"),
        ({"top k": good}, ValueError, "must be a word"),
        ({"tower": tower}, TypeError, "'tower' must be a tf.function"),
        ({"tower": good.get_concrete_function()}, TypeError, "not a concrete function"),
    ]:
        with pytest.raises(error, match=message):
            tf_sparse.export(model, tmp_path, endpoints=endpoints)
    whole = tf.function(lambda ids: model({"user": ids, "item": ids}), good.input_signature)
    with pytest.raises(ValueError, match="uses 'items', which is not in the model"):
        tf_sparse.export(tower, tmp_path, endpoints={"whole": whole}, updatable=True)
    assert not list(tmp_path.iterdir())


# Alike features are looked up as one, and must still behave as separate ones.

SIZES = {"a": 5, "b": 9, "c": 7}


def collection(shape, ragged=False, **options):
    tables = {name: Table(rows, 3, **options) for name, rows in SIZES.items()}
    inputs = {name: keras.Input(shape, dtype="int64", ragged=ragged, name=name) for name in tables}
    return keras.Model(inputs, tf_sparse.DistEmbeddingCollection(tables)(inputs))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"combiner": "sum", "out_of_range": "zeros"},
        {"combiner": "mean", "mask_zero": True},
        {"combiner": "sqrtn", "mask_zero": True, "out_of_range": "zeros"},
    ],
    ids=str,
)
@pytest.mark.parametrize("ragged", [False, True])
def test_joined_features_answer_as_the_model_does(tmp_path, ragged, options):
    model = collection((None,) if ragged else (2,), ragged, **options)
    loaded, random = exported(model, tmp_path), np.random.default_rng(0)
    beyond = 2 * ("out_of_range" in options)
    for batch in (0, 1, 2, 6, 6):
        inputs = {}
        for name, rows in SIZES.items():
            lengths = random.choice([0, 0, 1, 3, 300], batch) if ragged else np.full(batch, 2)
            ids = random.integers(-beyond, rows + beyond, lengths.sum())
            bags = tf.RaggedTensor.from_row_lengths(ids, lengths)
            inputs[name] = bags if ragged else tf.reshape(ids, [-1, 2])
        answers = (tf.nest.flatten(call(inputs), True) for call in (loaded.serve, model))
        for ours, theirs in zip(*answers, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def test_joined_features_name_the_one_at_fault(tmp_path):
    server = served(collection((None,), ragged=True, combiner="sum"), tmp_path)
    good = {f"{name}_values": [1, 2] for name in SIZES}
    good |= {f"{name}_row_splits": [0, 1, 2] for name in SIZES}
    for change, message in [
        ({"a_values": [1, 5]}, "a: id 5 "),  # which the array has, as b's first row
        ({"c_values": [-1, 0]}, "c: id -1 "),
        *(
            ({f"{name}_row_splits": splits}, f"{name}: the row splits must ascend")
            for name in "bc"
            for splits in ([], [1, 2], [0, 1], [0, 3, 2], [0, -1, 2], [0, 2**32 + 1, 2])
        ),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            predict(server, {name: np.int64(values) for name, values in (good | change).items()})


# A server's session checks no shape, and JSON cannot show the axes after one of length 0.


@pytest.fixture(scope="module")
def every_form(tmp_path_factory):
    """Each output is the sum of its feature's ids, times their weights."""
    specs = {
        "dense": lambda dtype: tf.TensorSpec([None, 3], dtype),
        "padded": lambda dtype: tf.TensorSpec([None, None, 2], dtype),
        "pairs": lambda dtype: tf.RaggedTensorSpec([None, None, 2], dtype, ragged_rank=1),
        "sparse": lambda dtype: tf.SparseTensorSpec([None, None], dtype),
    }

    class Sums(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = DistEmbedding(9, 1, combiner="sum", weights=np.arange(9.0)[:, None])
            self.built = True

        def call(self, features):
            return {name: self.table(features[name], features[f"{name}_w"]) for name in specs}

    signature = {name: spec(tf.int64) for name, spec in specs.items()}
    signature |= {f"{name}_w": spec(tf.float32) for name, spec in specs.items()}
    return served(Sums(), tmp_path_factory.mktemp("forms"), input_signature=[signature])


def request_with_weights(**inputs):
    """Each id is its own weight."""
    parts = (name.partition("_") for name in inputs)
    return inputs | {
        f"{name}_w{line}{part}": inputs[name + line + part] for name, line, part in parts
    }


ONE_EACH = {
    "dense": [[1, 2, 3]],
    "padded": [[[1, 2]]],
    "pairs_values": [[2, 3]],
    "pairs_row_splits": [0, 1],
    "sparse_indices": [[0, 1]],
    "sparse_values": [4],
    "sparse_dense_shape": [1, 2],
}


def test_what_json_makes_of_empty_inputs_is_taken(every_form):
    empty = {"dense": [], "padded": [[], []], "pairs_values": [], "pairs_row_splits": [0, 0]}
    empty |= {"sparse_indices": [], "sparse_values": [], "sparse_dense_shape": [1, 0]}
    full = predict(every_form, request_with_weights(**ONE_EACH))
    sums = {name: full[name].item() for name in ("dense", "padded", "pairs_values", "sparse")}
    assert sums == {"dense": 14, "padded": 5, "pairs_values": 13, "sparse": 16}
    answer = predict(every_form, request_with_weights(**empty))
    assert answer.pop("pairs_row_splits").tolist() == [0, 0] and answer["sparse"].item() == 0
    shapes = {name: output.shape for name, output in answer.items()}
    assert shapes == {
        "dense": (0, 1),
        "padded": (2, 0, 1),
        "pairs_values": (0, 1),
        "sparse": (1, 1),
    }


@pytest.mark.parametrize(
    "change",
    [
        {"dense": [[1, 2, 3, 4, 5, 6]]},
        {"dense": [1, 2, 3]},
        {"dense": [[[1, 2, 3]]]},
        {"padded": [[1, 2]]},
        {"pairs_values": [[1, 2, 3]]},
        {"pairs_row_splits": [[0, 1]]},
        {"sparse_indices": [[0, 1, 0]]},
        {"sparse_values": [[4]]},
        {"sparse_dense_shape": [1, 2, 3]},
    ],
    ids=str,
)
def test_an_input_of_another_shape_is_refused_by_name(every_form, change):
    (name,) = change
    with pytest.raises(tf.errors.InvalidArgumentError, match=name.replace("_", "_(w_)?")):
        predict(every_form, request_with_weights(**ONE_EACH | change))


def test_the_default_signature_takes_json_and_checks_shapes_too(tmp_path):
    tags = keras.Input((None,), dtype="int64", sparse=True)
    server = served(keras.Model(tags, DistEmbedding(9, 2, combiner="mean")(tags)), tmp_path)
    request = {"inputs_0": [], "inputs_0_1": [], "inputs_0_2": [1, 5]}
    assert predict(server, request, "serving_default")["output_0"].tolist() == [[0, 0]]
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        predict(server, request | {"inputs_0": [[0, 1, 1]], "inputs_0_1": [3]}, "serving_default")


def test_ragged_and_sparse_outputs_come_in_named_parts(tmp_path):
    words = keras.Input((None,), dtype="string", ragged=True, name="words")
    table = tf_sparse.DynamicEmbedding(9, 1)
    model = keras.Model(words, table(words))
    table.set_rows(["a", "b"], [[1], [2]])

    @tf.function(input_signature=[tf.TensorSpec([None, 2])])
    def others(x):
        twice = tf.RaggedTensor.from_nested_row_splits(x[0], [[0, 2], [0, 0, 2]])
        return {"s": tf.sparse.from_dense(x), "s_values": -x, "twice": twice}

    server = served(model, tmp_path, endpoints={"others": others})
    answer = predict(server, {"words_values": ["b", "c", "a"], "words_row_splits": [0, 0, 3]})
    np.testing.assert_equal(
        answer, {"output_0_values": [[2], [0], [1]], "output_0_row_splits": [0, 0, 3]}
    )
    expected = {"s_indices": [[0, 1]], "s_values_": [5], "s_dense_shape": [1, 2]}
    expected |= {"s_values": [[0, -5]], "twice_values": [0, 5]}
    expected |= {"twice_row_splits_0": [0, 2], "twice_row_splits_1": [0, 0, 2]}
    np.testing.assert_equal(predict(server, {"x": [[0, 5]]}, "others"), expected)
