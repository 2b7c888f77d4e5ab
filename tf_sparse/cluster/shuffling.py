"""Makes workers shuffle alike before they divide a dataset among themselves.

Each worker takes every n-th element of its copy. If the copies are in different orders, some
examples are trained twice and others never. A dataset cannot be changed once it is made, so it is
made again from its graph, with seeds that the workers share.
"""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_sparse.cluster.processes import Processes, digest
from tf_sparse.compat.tf import datasets

# The two seeds of a shuffle. None stands for one that is computed.
Seeds: TypeAlias = tuple[int | None, ...]
UNSEEDED = (0, 0)

# For each op that orders a dataset at random, the numbers of two inputs: the first of its two
# seeds, and the generator that holds them once the dataset is made.
_OPS = {
    "ShuffleDataset": (2, None),
    "ShuffleDatasetV3": (2, 4),
    "ShuffleAndRepeatDataset": (2, None),
    "ShuffleAndRepeatDatasetV2": (2, 5),
    "GlobalShuffleDataset": (1, 3),
    "RandomDataset": (0, None),
    "RandomDatasetV2": (0, 2),
}
_TENSOR_SHUFFLE = "RandomShuffle"  # which has its seeds in attributes
_MAX_GRAPH_BYTES = 2**31 - 1
_REFUSAL = (
    "The workers shuffle this dataset differently before they divide it, so some examples would be "
    "trained twice and others never. It cannot be seeded for you, because {}. Give every "
    "`shuffle`, `list_files` and `sample_from_datasets` the same `seed` on all workers, and call "
    "`tf.random.set_seed` with one number or not at all."
)


def before_shards(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """Returns the stages whose order decides what a `shard` in the dataset takes."""
    shards = filter(datasets.is_shard, datasets.stages(dataset))
    return [stage for shard in shards for stage in datasets.stages(shard)]


def seeds_in(stages: Sequence[tf.data.Dataset]) -> list[Seeds]:
    """Returns the seeds of every shuffle in these stages, and in the functions that they call."""
    pairs = [pair for stage in stages if (pair := datasets.seeds_of(stage))]
    known = [map(tf.get_static_value, pair) for pair in pairs]
    seeds = [tuple(None if seed is None else int(seed) for seed in pair) for pair in known]
    functions = [function for stage in stages for function in datasets.functions_of(stage)]
    graphs = [function.graph.as_graph_def() for function in functions]
    if tf.executing_eagerly():
        hidden = list(map(tf.data.experimental.to_variant, filter(datasets.is_opaque, stages)))
        hidden += [one for f in functions for one in f.captured_inputs if one.dtype == tf.variant]
        graphs += filter(None, map(_graph_of, hidden))
    for graph in graphs:
        for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
            seeds += _seeds_of_nodes(nodes)
    return seeds


def new_seed() -> int:
    return 1 + secrets.randbelow(2**31 - 2)


def shuffled_alike(
    dataset: tf.data.Dataset, processes: Processes, is_divided: Callable[[], bool]
) -> tf.data.Dataset:
    """Returns a dataset that all workers divide in one order. Every worker calls this.

    `is_divided` says whether the strategy will divide its elements, as a `shard` in it does.
    """
    is_made = isinstance(dataset, tf.data.Dataset) and tf.executing_eagerly()
    if processes.count == 1 or not is_made:
        return dataset
    stages = datasets.stages(dataset)
    # Asking may rewrite the dataset's graph, so it is left out where the answer cannot matter.
    if (seeds := seeds_in(stages)) and not is_divided():
        seeds = seeds_in(before_shards(dataset))
    unseeded = UNSEEDED in seeds
    has_variables = any(f.variables for stage in stages for f in datasets.functions_of(stage))
    proposal = new_seed() if unseeded else 1 + digest(sorted(map(repr, seeds)))
    told = processes.integers([unseeded, proposal, has_variables])
    any_unseeded, proposals, with_variables = zip(*told, strict=True)
    if not any(any_unseeded) and len(set(proposals)) == 1:
        return dataset
    if any(with_variables):
        raise ValueError(_REFUSAL.format("a copy of it would not follow the variables it reads"))
    seeded = _seeded(dataset, proposals[0])
    if any(failed for (failed,) in processes.integers([seeded is None])):
        raise ValueError(_REFUSAL.format("TensorFlow cannot copy it, as when it holds over 2 GB"))
    return seeded


def _seeds_of_nodes(nodes: Any) -> Iterator[Seeds]:
    """Yields the seeds of each shuffle among the nodes of a graph or of a function."""
    constants = {node.name: node.attr["value"].tensor for node in nodes if node.op == "Const"}
    for node in nodes:
        if node.op == _TENSOR_SHUFFLE:
            yield node.attr["seed"].i, node.attr["seed2"].i
        elif node.op in _OPS:
            names = [name.split(":")[0] for name in node.input[_OPS[node.op][0] :][:2]]
            yield tuple(
                int(tf.make_ndarray(constants[n])) if n in constants else None for n in names
            )


def _graph_of(variant: tf.Tensor) -> Any:
    """Returns the `GraphDef` that makes a dataset, or None if TensorFlow cannot write one."""
    ignore = tf.data.experimental.ExternalStatePolicy.IGNORE.value
    try:
        written = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=ignore)
    except tf.errors.OpError:
        return None
    graph = tf.compat.v1.GraphDef.FromString(written.numpy())
    return graph if graph.node else None


def _bytes_in(dataset: tf.data.Dataset) -> int:
    """Returns the size of a dataset's arrays. TensorFlow would copy them thrice, then give up."""
    held = tf.nest.flatten([list(vars(stage).values()) for stage in datasets.stages(dataset)])
    tensors = {id(one): one for one in held if isinstance(one, tf.Tensor)}.values()
    return sum(one.shape.num_elements() * one.dtype.size for one in tensors)


def _seeded(dataset: tf.data.Dataset, seed: int) -> tf.data.Dataset | None:
    """Returns a copy whose shuffles take their seeds from this one, or None if there is none."""
    variant = tf.data.experimental.to_variant(dataset)
    if _bytes_in(dataset) > _MAX_GRAPH_BYTES or (graph := _graph_of(variant)) is None:
        return None
    _set_seeds(graph.node, seed, in_function=False)
    for function in graph.library.function:
        _set_seeds(function.node_def, seed, in_function=True)
    try:
        with tf.device(variant.device):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    except tf.errors.OpError:
        return None
    copy = tf.data.experimental.from_variant(variant, dataset.element_spec)
    copy.original = dataset  # which keeps the Python functions that the graph names
    return copy


def _set_seeds(nodes: Any, seed: int, in_function: bool) -> None:
    """Seeds the shuffles of a graph or of a function. The two name their inputs differently."""

    def add(op: str, output: str, value: int | None = None) -> str:
        node = nodes.add(name=f"tf_sparse_seed_{len(nodes)}", op=op)
        if value is not None:
            node.attr["dtype"].type = tf.int64.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int64))
        return f"{node.name}:{output}:0" if in_function else node.name

    for number, node in enumerate([n for n in nodes if n.op in (*_OPS, _TENSOR_SHUFFLE)], 1):
        if node.op == _TENSOR_SHUFFLE:
            node.attr["seed"].i, node.attr["seed2"].i = seed, number
        else:
            first, generator = _OPS[node.op]
            node.input[first] = add("Const", "output", seed)
            if not in_function:  # where the second seed may be an argument, such as the epoch
                node.input[first + 1] = add("Const", "output", number)
            if generator is not None:
                node.input[generator] = add("DummySeedGenerator", "handle")
