import contextlib
import json
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from compositions import IDS, KINDS, START
from helpers import examples, fit, mirrored, run_python, small_model
from session import Session
from tensorflow.core.protobuf import saved_model_pb2

import tf_sparse
from tf_sparse.cluster.processes import Processes
from tf_sparse.saving.contents import storages_of
from tf_sparse.serving import sources
from tf_sparse.tables import pieces, turns

SERVER = """
import json, sys
sys.modules["tf_sparse"] = None  # importing it now fails
import tensorflow as tf
answers = {}
for path in sys.argv[1:]:
    loaded = tf.saved_model.load(path)
    answers[path] = []
    for ids in ([[1, 2, 3]], [[1, 2, -1]], [[1, 2, 2**40]]):
        try:
            (output,) = loaded.signatures["serving_default"](tf.constant(ids, tf.int64)).values()
            answers[path].append(float(output[0, 0]))
        except tf.errors.InvalidArgumentError as error:
            answers[path].append(error.message)
print("ANSWERS" + json.dumps(answers) + "ANSWERS")
"""


def test_serves_without_the_plugin_at_the_size_of_one_table(tmp_path):
    rows, models = 200_000, {}
    for name, options, export in [
        ("error", {}, keras.Model.export),
        ("error_sharded", {"num_shards": 3, "embeddings_regularizer": "l2"}, tf_sparse.export),
        ("zeros_sharded", {"partition": [2, 50], "out_of_range": "zeros"}, keras.Model.export),
    ]:
        model = models[str(tmp_path / name)] = small_model(
            tf_sparse.SparseAdam(0.1), rows, **options
        )
        fit(model, 1)
        export(model, tmp_path / name)
        size = sum(file.stat().st_size for file in (tmp_path / name).rglob("*"))
        assert 1 < size / (rows * 4 * 4) < 1.1

    answers = json.loads(run_python("-c", SERVER, *models).split("ANSWERS")[1])
    for path, model in models.items():
        good, negative, huge = answers[path]
        assert good == pytest.approx(float(model(np.array([[1, 2, 3]]))[0, 0]), abs=1e-6)
        if "zeros" in path.rsplit("/")[-1]:
            assert (
                negative
                == huge
                == pytest.approx(float(model(np.array([[1, 2, -1]]))[0, 0]), abs=1e-6)
            )
        else:
            assert "Table table: id -1 " in negative and f"Table table: id {2**40} " in huge


def test_subclassed_model_with_a_signature(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = tf_sparse.DistEmbedding(30, 2, num_shards=2)

        def call(self, ids):
            return self.table(ids)

    model, ids = Model(), examples()[0]
    expected = model(ids)
    tf_sparse.export(model, tmp_path, input_signature=[tf.TensorSpec([None, None], tf.int64)])
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.serve(ids), expected)


def test_only_a_model_is_exported(tmp_path):
    with pytest.raises(TypeError, match=r"keras\.Model"):
        tf_sparse.export(tf_sparse.DistEmbedding(3, 2), tmp_path)


def around(kind):
    lookup, ids = KINDS[kind](), keras.Input((3,), dtype="int64")
    model = keras.Model(ids, lookup(ids))
    model(IDS)
    return model


OURS = [kind for kind in KINDS if kind != "stock"]
SPEC = tf.TensorSpec([None, 3], tf.int64)


def assert_serves_alone(folder):
    """A session finds no variables in `tf.saved_model.save` of a Keras model, even a stock one."""
    assert not any(op.startswith("TfSparse") for op in ops_in(folder))
    loaded = tf.saved_model.load(str(folder))
    (output,) = loaded.signatures["serving_default"](tf.constant(IDS)).values()
    np.testing.assert_array_equal(output, START[IDS])


def ops_in(folder):
    (graph,) = saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs
    return {node.op for f in graph.graph_def.library.function for node in f.node_def}


@pytest.mark.sampled
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("replicas", [1, 2])
def test_tensorflows_own_save_serves_or_names_the_remedy(tmp_path, kind, replicas):
    with mirrored(2).scope() if replicas > 1 else contextlib.nullcontext():
        model = around(kind)
    tf.saved_model.save(model, tmp_path / "plain")
    assert_serves_alone(tmp_path / "plain")

    traced = tf.function(model).get_concrete_function(SPEC)
    if any(op.type.startswith("TfSparse") for op in traced.graph.get_operations()):
        with pytest.raises(ValueError, match=r"Use tf_sparse\.export"):
            tf.saved_model.save(model, tmp_path / "traced", traced)
    else:
        tf.saved_model.save(model, tmp_path / "traced", traced)
        assert_serves_alone(tmp_path / "traced")


def test_a_training_step_may_be_saved_with_our_ops(tmp_path):
    lookup, optimizer, module = KINDS["pooled"](), tf_sparse.SparseSGD(), tf.Module()
    optimizer.build(lookup.weights)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = lookup(ids)
        optimizer.apply(tape.gradient(loss, lookup.weights))

    module.state = [variable.value for variable in (*lookup.weights, *optimizer.variables)]
    module.step = tf.function(step).get_concrete_function(SPEC)
    tf.saved_model.save(module, tmp_path)
    assert "TfSparsePoolVariable" in ops_in(tmp_path)


def test_export_checks_what_it_wrote(tmp_path):
    class Merging(keras.Layer):
        def call(self, rows):
            return tf_sparse.deduplicate(tf.IndexedSlices(rows, tf.range(tf.shape(rows)[0]))).values

    model = keras.Sequential([around("plain"), Merging()])
    with pytest.raises(ValueError, match=r"\['TfSparseDeduplicate'\], which a server cannot run"):
        tf_sparse.export(model, tmp_path / "new")
    assert list(tmp_path.iterdir()) == []


def test_a_table_that_the_export_builds_stays_built(tmp_path):
    class Lazy(keras.Model):
        def build(self, shape):
            self.table = tf_sparse.DistEmbedding(10, 4)

        def call(self, ids):
            return self.table(ids)

    model = Lazy()
    model.build(SPEC.shape)
    tf_sparse.export(model, tmp_path, input_signature=[SPEC])
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.serve(IDS), model(IDS))


def lookup_in(layer):
    ids = keras.Input((), dtype="int64", name="id")
    return keras.Model(ids, layer(ids))


@pytest.mark.parametrize("options", [{}, {"num_shards": 2}, {"table_dtype": "bfloat16"}, None])
def test_a_nan_in_a_table_is_refused_with_its_id_until_that_is_reset(tmp_path, options):
    layer = tf_sparse.DynamicEmbedding(20, 4, name="t")
    layer = layer if options is None else tf_sparse.DistEmbedding(20, 4, name="t", **options)
    model = lookup_in(layer)
    layer.set_rows([3, 17], [[1, 2, 3, 4], [1, np.nan, 3, 4]])
    with pytest.raises(ValueError, match=r"'t' holds NaN for the id 17\..*`reset_rows`"):
        tf_sparse.export(model, tmp_path / "1")
    assert not list(tmp_path.iterdir())
    if not options:
        layer.reset_rows([17])
        tf_sparse.export(model, tmp_path / "1")
        rows = Session(tmp_path / "1").run("predict", {"id": [3, 17]})["output_0"]
        np.testing.assert_array_equal(rows, layer([3, 17]))


def test_a_nan_in_any_other_variable_is_refused_by_name(tmp_path):
    with mirrored(2).scope():
        head = keras.layers.Dense(1, name="head")
        model = lookup_in(lambda ids: head(tf_sparse.DistEmbedding(5, 4)(ids)))
    outside = tf.Variable(np.nan, name="temperature")
    scaled = tf.function(lambda scores: scores / outside, [tf.TensorSpec([None])])
    with pytest.raises(ValueError, match="'temperature' holds NaN"):
        tf_sparse.export(model, tmp_path, endpoints={"scaled": scaled})
    head.bias.assign([np.nan])
    with pytest.raises(ValueError, match="'head/bias' holds NaN"):
        tf_sparse.export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_dense_weights_nan_is_named_before_a_tables(tmp_path):
    table, head = tf_sparse.DistEmbedding(5, 4, num_shards=2), keras.layers.Dense(1, name="head")
    model = lookup_in(lambda ids: head(table(ids)))
    tf_sparse.export(model, tmp_path / "export", updatable=True)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    table.set_rows([3], [[np.nan] * 4])
    head.bias.assign([np.nan])
    writers = tf_sparse.export, tf_sparse.export_changes, tf_sparse.save_checkpoint
    for write, name in zip(writers, ("export", "1.npz", "checkpoint"), strict=True):
        with pytest.raises(ValueError, match="'head/bias' holds NaN"):
            write(model, tmp_path / name)


def test_a_write_from_another_thread_waits_for_the_export(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 8)
    model = lookup_in(layer := tf_sparse.DistEmbedding(8, 2, "ones", num_shards=2))

    def write():
        with turns.between_steps(storages_of(model)):
            layer.set_table(np.zeros((8, 2)))

    writer, encode = threading.Thread(target=write), []

    def start_writer_and_encode(*arguments, real=sources.encode_checked):
        if not encode:
            writer.start()
            writer.join(0.3)  # which is time enough for it to write, were it not held off
        encode.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(sources, "encode_checked", start_writer_and_encode)
    tf_sparse.export(model, tmp_path)
    writer.join()
    assert len(encode) == 2 and not layer.get_table().any()
    assert Session(tmp_path).run("predict", {"id": np.arange(8)})["output_0"].all()


def test_a_stock_step_during_the_export_is_noticed(tmp_path, monkeypatch):
    model = lookup_in(tf_sparse.DistEmbedding(8, 2))
    optimizer, encode = keras.optimizers.SGD(), sources.encode_checked

    def step_and_encode(*arguments):
        optimizer.apply([tf.ones([8, 2])], model.trainable_weights)
        return encode(*arguments)

    monkeypatch.setattr(sources, "encode_checked", step_and_encode)
    with pytest.raises(RuntimeError, match=r"trained the model .* while it was being exported"):
        tf_sparse.export(model, tmp_path, table_dtype="float16")
    assert not list(tmp_path.iterdir())


def test_a_half_written_table_is_not_exported(tmp_path):
    model = lookup_in(tf_sparse.DistEmbedding(8, 2, name="t"))
    with pytest.raises(KeyboardInterrupt), turns.overwriting(storages_of(model), "load_checkpoint"):
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="cannot be exported, because `load_checkpoint`"):
        tf_sparse.export(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_key_that_was_reset_is_in_no_file_of_a_later_export(tmp_path):
    model = lookup_in(layer := tf_sparse.DynamicEmbedding(20, 4))
    keys, rows = np.int64([3**35, 3**36]), np.random.default_rng(0).random((2, 4), "float32")
    layer.set_rows(keys, rows)
    tf_sparse.export(model, tmp_path)
    layer.reset_rows(keys[:1])
    for updatable in (False, True):
        tf_sparse.export(model, tmp_path, updatable=updatable)
        stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        found = [[value.tobytes() in stored for value in part] for part in (keys, rows)]
        assert found == [[False, True], [False, True]]


def test_the_wait_for_a_worker_that_never_calls_has_a_limit(tmp_path, monkeypatch):
    def nobody_answers(processes, text, limited=True):
        assert limited, "This would wait for ever."
        raise TimeoutError

    model = lookup_in(tf_sparse.DistEmbedding(8, 2))
    monkeypatch.setattr(Processes, "texts", nobody_answers)
    with pytest.raises(TimeoutError):
        tf_sparse.export(model, tmp_path)
