import json
import re
from pathlib import Path

from helpers import run_python
from sampling import EVERY_CASE

FUZZER = Path(__file__).parents[1] / "programs/fuzz_ops.py"
CALLS = 12_000 if EVERY_CASE else 7000  # which are the first of those


def test_no_input_ends_the_process_or_leaves_a_partial_write():
    counts = json.loads(re.search("COUNTS (.*)", run_python(FUZZER, 0, CALLS))[1])
    del counts["use_huge_pages"]  # which takes any variable
    assert all(n["accepted"] > 10 and n["refused"] > 10 for n in counts.values()), counts


HUGE_SHAPES = """
import resource, pytest, tensorflow as tf, tf_sparse
layers = [tf_sparse.DistEmbedding(10, 64, combiner="sum", num_shards=n) for n in (1, 2)]
for layer in layers:
    layer(tf.SparseTensor([[0, 0]], tf.constant([1], tf.int64), [2, 1]))
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for layer in layers:
    with pytest.raises(tf.errors.ResourceExhaustedError):
        layer(tf.SparseTensor([[0, 0]], tf.constant([1], tf.int64), [2**31 - 1, 1]))
values = tf.reshape(tf.zeros([0]), tf.constant([0, 2**40, 2**40], tf.int64))
with pytest.raises(tf.errors.InvalidArgumentError):
    tf_sparse.deduplicate(tf.IndexedSlices(values, tf.zeros([0], tf.int64)))
print("all refused")
"""


def test_shapes_too_large_to_allocate_or_to_count_are_refused():
    assert "all refused" in run_python("-c", HUGE_SHAPES)
