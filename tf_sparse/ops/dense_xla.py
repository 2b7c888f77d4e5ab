"""Chooses the ops of a step that XLA compiles: the dense layers, the loss and their gradients.

`jit_scope` marks each new op, and TensorFlow compiles marked ops that are connected as one program.
It does so again for each new shape, and it moves a marked op from the host to its neighbours' GPU.
These stay outside, as do the bodies of loops, branches and nested functions, which get no marks:

- our ops, the stock ops that we trace, and the gradients of those;
- the optimizer's ops, and any op with a side effect, such as an assertion or a variable's read;
- beside a GPU, any op that the user has placed on the host, whose inputs would cross whole;
- any op on a tensor that *varies*: one whose size may depend on values, and not only on shapes.
"""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_sparse.compat import call_stack
from tf_sparse.compat.tf import xla
from tf_sparse.ops import library

VARIES = "tf_sparse_varies"  # an attribute of each such tensor
_SIZED_BY_VALUES = ("Where", "Unique", "DynamicPartition", "Ragged", "StringSplit")
_WITH_A_BODY = ("PartitionedCall", "If", "Case", "While")
_LEAST_OPS = 4  # in a program that is worth its launch, as TensorFlow's own clustering has it


def marking(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wraps a function of a batch, so that its ops are marked when it is traced."""

    @tf.autograph.experimental.do_not_convert
    def marked_step(data: Any) -> Any:
        if tf.executing_eagerly():  # as with `tf.config.run_functions_eagerly`
            return step(data)
        note_ragged(data)
        choice, is_on_gpu = _Choice(tf.compat.v1.get_default_graph()), library.runs_on_gpu()
        with tf.xla.experimental.jit_scope(choice.decide):
            result = step(data)
        # An op gets its device only after its mark.
        dropped = {op for op in choice.marked if is_on_gpu and _is_pinned_to_host(op)}
        for group in _connected({*choice.marked} - dropped):
            dropped.update([] if _is_worth_compiling(group, choice.constant) else group)
        for op in dropped:
            xla.withdraw(op)
        return result

    return marked_step


def unbroken(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps what runs a marked step, so that TensorFlow's own rewrites do not cut its programs.

    Remapping fuses ops into ones that XLA lacks, and the other two passes add ops without a mark.
    A CPU is faster with their few cuts: a program takes its scratch memory as one block, and the C
    library hands a large one back to the kernel after every step.
    """
    on_gpu = ("arithmetic_optimization", "layout_optimizer") if library.sees_gpu() else ()
    return xla.without_rewrites(function, ("remapping", *on_gpu))


def note_ragged(nest: Any) -> None:
    """Notes that the values of any ragged or sparse tensors vary, with their inner layout."""
    for part in [] if tf.executing_eagerly() else tf.nest.flatten(nest):
        if isinstance(part, tf.RaggedTensor):
            note_varying(part.flat_values, *part.nested_row_splits[1:])
        elif isinstance(part, tf.SparseTensor):
            note_varying(part.values, part.indices)


def note_varying(*tensors: tf.Tensor) -> None:
    """Notes that tensors vary. A result of ours does if it has the shape of an input that does."""
    for tensor in tensors:
        # An integer of a known shape may still be the size of what follows.
        if not (tensor.dtype.is_floating and tensor.shape.is_fully_defined()):
            setattr(tensor, VARIES, True)


def _varies(tensor: tf.Tensor) -> bool:
    return hasattr(tensor, VARIES)


class _Choice:
    """Decides for each op of one graph, in the order in which they are made."""

    def __init__(self, graph: tf.Graph) -> None:
        self.marked: list[tf.Operation] = []
        self.constant: set[tf.Operation] = set()  # those of them that TensorFlow will fold away
        self._graph = graph
        # A tape knows a forward op only by a name scope: the op's name, or the parent of that.
        self._scopes_outside: set[str] = set()

    def decide(self, node: Any) -> bool:
        op, origin = self._graph.get_operation_by_name(node.name), call_stack.origin_of_op(__name__)
        reads_varying = any(map(_varies, op.inputs))
        if origin.is_ours:  # what a layer returns has the shape of its ids, unless they are ragged
            is_outside, varies = True, origin.is_backward
        elif origin.forward_scope is None:
            is_outside = varies = reads_varying or op.type.startswith(_SIZED_BY_VALUES)
        else:  # A gradient has the shape of its op's result, once any slices have been summed.
            varies = origin.forward_scope in self._scopes_outside
            is_outside = varies or (reads_varying and op.type == "UnsortedSegmentSum")
        if varies:
            note_varying(*op.outputs)
        if is_outside and not origin.is_backward and _gives_floats(op):
            self._scopes_outside |= {op.name, op.name.rpartition("/")[0]}
        if is_outside or not _is_arithmetic(op) or call_stack.optimizer_is_applying():
            return False
        self.marked.append(op)
        if all(tensor.op in self.constant for tensor in op.inputs):
            self.constant.add(op)
        return True


def _is_pinned_to_host(op: tf.Operation) -> bool:
    return tf.DeviceSpec.from_string(op.device).device_type == "CPU"


def _gives_floats(op: tf.Operation) -> bool:
    return any(tensor.dtype.is_floating for tensor in op.outputs)


def _is_arithmetic(op: tf.Operation) -> bool:
    """Whether an op only computes numbers. TensorFlow itself skips those that XLA lacks."""
    if op.op_def.is_stateful or op.type == "Placeholder" or op.type.endswith(_WITH_A_BODY):
        return False
    return all(t.dtype.is_numeric or t.dtype.is_bool for t in (*op.inputs, *op.outputs))


def _is_worth_compiling(group: list[tf.Operation], constant: set[tf.Operation]) -> bool:
    """Work on integers alone is mostly on ids, which the host would have to fetch back."""
    working = [op for op in group if op not in constant and op.type != "Identity"]
    return len(working) >= _LEAST_OPS and any(map(_gives_floats, working))


def _connected(ops: set[tf.Operation]) -> Iterator[list[tf.Operation]]:
    """Yields the ops in groups, between which no tensor passes directly."""
    left = set(ops)
    while left:
        group = [left.pop()]
        for op in group:
            readers = (reader for tensor in op.outputs for reader in tensor.consumers())
            found = left.intersection([*(tensor.op for tensor in op.inputs), *readers])
            left -= found
            group += found
        yield group
