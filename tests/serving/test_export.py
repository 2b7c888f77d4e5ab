import contextlib
import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from compositions import IDS, KINDS, START
from helpers import examples, fit, mirrored, run_python, small_model
from tensorflow.core.protobuf import saved_model_pb2

import tf_sparse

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
    assert not any(op.startswith("TfSparse") for op in ops_in(folder))
    loaded = tf.saved_model.load(str(folder))
    (output,) = loaded.signatures["serving_default"](tf.constant(IDS)).values()
    np.testing.assert_array_equal(output, START[IDS])


def ops_in(folder):
    (graph,) = saved_model_pb2.SavedModel.FromString(
        (folder / "saved_model.pb").read_bytes()
    ).meta_graphs
    return {node.op for f in graph.graph_def.library.function for node in f.node_def}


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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_failed_export_leaves_the_older_one_and_a_good_one_leaves_other_files(
    tmp_path, monkeypatch
):
    tf_sparse.export(around("sharded"), tmp_path)
    (tmp_path / "assets.extra").mkdir()
    (tmp_path / "assets.extra/warmup").write_text("mine")
    (tmp_path / "variables/variables.index.bak").write_text("mine")
    before, newer, rename = contents(tmp_path), around("weighted"), tf.io.gfile.rename
    for failing in itertools.count():
        moves = itertools.count()

        def move(source, target, failing=failing, moves=moves):
            if (tmp_path / "saved_model.pb").exists():
                assert contents(tmp_path / "variables").items() <= before.items(), "a mixture"
            if next(moves) == failing:
                raise OSError("The disk is full.")
            rename(source, target)

        monkeypatch.setattr(tf.io.gfile, "rename", move)
        try:
            tf_sparse.export(newer, tmp_path)
            break
        except OSError:
            assert contents(tmp_path) == before
    assert failing > 4
    assert_serves_alone(tmp_path)
    assert contents(tmp_path).keys() == before.keys() and contents(tmp_path) != before


def test_a_new_folder_appears_whole(tmp_path, monkeypatch):
    save, seen = tf.saved_model.save, []

    def watched(*arguments, **options):
        save(*arguments, **options)
        seen.extend(path.name for path in tmp_path.iterdir())

    monkeypatch.setattr(tf.saved_model, "save", watched)
    tf_sparse.export(around("plain"), f"{tmp_path}/7/")
    assert [name[0] for name in seen] == ["."]
    assert [path.name for path in tmp_path.iterdir()] == ["7"]
    assert_serves_alone(tmp_path / "7")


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
