import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import examples, fit, run_python, small_model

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
