"""Follows an id from `layer(ids)` to its updated row, and holds it to docs/architecture.md."""

import dataclasses
import itertools
import re
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse

PACKAGE = Path(tf_sparse.__file__).parent
MANUAL = Path(__file__).parents[2] / "docs/architecture.md"
ID, MOST_FILES = 7, 15
# The function with which each stage begins, in order.
STAGES = [
    *("_pack", "_fetch", "_pool_in_kernel", "_row_for_each_id", "_pool_in_stock_ops", "_slices"),
    *("merge_gradients", "send", "check", "_resolve", "_clip_and_apply"),
]
LAYERS = {
    "one shard": lambda: tf_sparse.DistEmbedding(10, 4),
    "two shards": lambda: tf_sparse.DistEmbedding(10, 4, num_shards=2),
    "dynamic": lambda: tf_sparse.DynamicEmbedding(10, 4),
}


def tensors_in(value):
    if isinstance(value, tf.Tensor):
        yield value
    elif isinstance(value, tf.IndexedSlices):
        yield value.indices
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in(list(vars(value).values()))


def comes_from_the_ids(tensor):
    """Whether a graph computes it from the step's input, in integers all the way."""
    if not tensor.dtype.is_integer or tensor.op.type in ("Shape", "ShapeN", "Size"):
        return False
    return tensor.op.type == "Placeholder" or any(map(comes_from_the_ids, tensor.op.inputs))


def holds_the_id(tensor):
    """Eagerly it goes by the value: the id, or its row in shard 1 or in an empty dynamic table."""
    if tf.is_symbolic_tensor(tensor):
        return comes_from_the_ids(tensor)
    return tensor.dtype == tf.int64 and tensor.numpy().ravel().tolist() in ([ID], [3], [0])


def calls_given_the_id(step):
    """Returns the file and the name of each of our functions that has the id in an argument."""
    calls = []

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)):
            given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
            if any(map(holds_the_id, tensors_in(given))):
                calls.append((str(Path(code.co_filename).relative_to(PACKAGE)), code.co_name))

    sys.setprofile(watch)
    try:
        step()
    finally:
        sys.setprofile(None)
    return calls


def way_through(layer, in_fit):
    optimizer, ids = tf_sparse.SparseAdam(), np.array([[ID]])
    if in_fit:
        model = keras.Sequential([keras.Input((1,), dtype="int64"), layer])
        model.compile(optimizer, "mse")
        return calls_given_the_id(lambda: model.fit(ids, np.ones((1, 1, 4)), verbose=0))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(tf.constant(ids)))
        optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)

    layer.build()
    return calls_given_the_id(step)


@pytest.mark.parametrize("in_fit", [False, True], ids=["eager", "fit"])
@pytest.mark.parametrize("name", LAYERS)
def test_an_id_crosses_few_files_and_returns_to_no_stage(name, in_fit):
    calls = way_through(LAYERS[name](), in_fit)
    files = list(dict.fromkeys(file for file, _ in calls))
    assert files[0].startswith("layers/") and "ops/apply.py" in files
    assert len(files) <= MOST_FILES
    in_step = (function for file, function in calls if file.startswith("step/"))
    stages = [stage for stage, _ in itertools.groupby(filter(STAGES.__contains__, in_step))]
    assert stages == sorted(set(stages), key=STAGES.index) and len(stages) >= 8
    if (name, in_fit) == ("two shards", True):
        section = MANUAL.read_text().split("## One id's way")[1].split("\n## ")[0]
        assert re.findall(r"^\| \d+ \| `([\w/]+\.py)`", section, re.M) == files
