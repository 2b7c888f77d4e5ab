"""Gives variables the gradients of results that TensorFlow cannot differentiate by itself.

`tf.custom_gradient` does not serve. It registers its closure for the life of the process, so a
table would never be freed, and it fails on a variable's handle inside a loop or a branch.

A loop or a branch that captures a variable also gives it a gradient of the whole variable's size.
So there a lookup reads through an alias, and its gradient leaves by way of a `_Mailbox`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from tf_sparse.compat.tf import graphs, resources, tapes
from tf_sparse.ops.mode import Mode
from tf_sparse.ops.picked import dense_shape
from tf_sparse.ops.rows import Gradient, compute_dtype, concatenated

Tensors = Sequence[tf.Tensor]
# From the gradients of the outputs to those of the sources. Of several outputs, one that the loss
# does not depend on has None.
Backward = Callable[[list[Any]], Sequence[Gradient | None]]


def attach_gradient(
    outputs: Tensors,
    sources: Tensors,
    backward: Backward,
    for_tapes: tuple[Tensors, Backward] | None = None,
) -> list[tf.Tensor]:
    """Returns the outputs again. Their gradient goes to the sources, and nowhere else.

    `for_tapes` are other sources and another function, for a tape opened in the same graph.
    A tape outside sees only the whole loop, branch or function.
    """
    count = len(outputs)
    graph = graphs.current_graph()
    if graph is None:
        if not tapes.tape_is_recording():
            return list(outputs)
        results = tf.identity_n(outputs)
    else:

        def of_inputs(*upstream: Gradient) -> list[Gradient | None]:
            given = [None if count > 1 and _is_filler(g) else g for g in upstream[:count]]
            return [None] * count + list(backward(given))

        with graph.gradient_override_map({"IdentityN": tapes.register_while_alive(of_inputs)}):
            passed = tf.identity_n([*outputs, *sources])
        passed[0].op.tf_sparse_backward = of_inputs  # so it lives as long as the graph
        results = passed[:count]
        for unused in passed[count:]:
            if unused.dtype == tf.resource:
                resources.clear_handle_data(unused)
    _record(outputs, results, *(for_tapes or (sources, backward)))
    return list(results)


def _is_filler(gradient: Gradient) -> bool:
    """Whether `tf.gradients` has made these zeros for an output that had no gradient."""
    return tf.is_symbolic_tensor(gradient) and gradient.op.type == "ZerosLike"


def _record(outputs: Tensors, results: Tensors, sources: Tensors, backward: Backward) -> None:
    """Tells the tapes that the results, which are the outputs again, come from the sources.

    A tape too makes zeros for an output without a gradient. So each result goes back to its output
    by a step of its own, which the tape takes only if there is one.
    """
    if len(outputs) == 1:
        tapes.record_on_tapes(results, sources, lambda gradient: list(backward([gradient])))
        return
    used: set[int] = set()

    def note(index: int, gradient: Gradient) -> list[Gradient]:
        used.add(index)
        return [gradient]

    def of_used(*upstream: Gradient) -> list[Gradient | None]:
        # Forward mode takes this step alone, when it is recorded.
        given = [g if i in used or not used else None for i, g in enumerate(upstream)]
        used.clear()  # a persistent tape may be asked again
        return list(backward(given))

    tapes.record_on_tapes(outputs, sources, of_used)
    for index, (output, result) in enumerate(zip(outputs, results, strict=True)):
        tapes.record_on_tapes([result], [output], partial(note, index))
    used.clear()


def attach_slices(
    outputs: Tensors,
    variables: Sequence[tf.Variable],
    others: Tensors,
    backward: Backward,
    table: str,
    trainable: bool,
    open_ids: tf.DType | None,
    mode: Mode,
) -> list[tf.Tensor]:
    """Does as `attach_gradient`, where `backward` gives slices for each variable, then the others'.

    `open_ids` is the dtype of the slices' ids if those have no range, and otherwise None.
    """
    handles, count = [variable.handle for variable in variables], len(variables)
    for variable in variables:
        _watch(variable)
    if not mode.in_control_flow:
        return attach_gradient(outputs, [*handles, *others], backward)

    sources: list[tf.Tensor] = []
    exits: list[Callable[[tf.IndexedSlices], tf.Tensor]] = []
    if trainable and _can_bypass(variables[0], mode):
        mailboxes = [_Mailbox(variable, open_ids) for variable in variables]
        sources, exits = [box.token for box in mailboxes], [box.post for box in mailboxes]
    elif trainable:
        sources, exits = handles, [partial(_as_dense, variable, table) for variable in variables]

    def out_of_control_flow(upstream: list[Gradient]) -> list[Gradient | None]:
        gradients = backward(upstream)
        return [*(leave(g) for leave, g in zip(exits, gradients, strict=False)), *gradients[count:]]

    for_tapes = [*handles, *others], backward
    return attach_gradient(outputs, [*sources, *others], out_of_control_flow, for_tapes)


def handle_for_reading(variable: tf.Variable, mode: Mode) -> tf.Tensor:
    """Returns a handle to read rows through, for results that get `attach_slices`."""
    if mode.in_control_flow:
        _watch(variable)
        if _can_bypass(variable, mode):
            with graphs.outside_control_flow(), tf.device(variable.device):
                return resources.alias_without_gradient(variable.handle)
    return variable.handle


def is_first_order_only(variables: Sequence[tf.Variable], others: Tensors) -> bool:
    """Whether a gradient function for these sources is enough, with no derivative of its own."""
    for variable in variables if tapes.tape_is_recording() else []:
        _watch(variable)
    sources = [*(variable.handle for variable in variables), *others]
    return not tapes.has_tangents(sources) and not tapes.may_differentiate_again(sources)


def _can_bypass(variable: tf.Variable, mode: Mode) -> bool:
    """Whether a `_Mailbox` can carry the variable's gradient out of the loops and branches.

    XLA has no lists of varying shapes, and gradients of higher orders wrap a loop in a function.
    """
    return not mode.is_xla and tapes.is_at_most_first_order(variable.handle)


def _as_dense(variable: tf.Variable, table: str, slices: tf.IndexedSlices) -> tf.Tensor:
    """Makes slices dense so that they can leave a loop, as in stock Keras. Our optimizers warn."""
    shape = None if slices.dense_shape is None else tf.get_static_value(slices.dense_shape)
    if shape is None or slices.dtype != variable.dtype or variable.shape != shape:
        raise ValueError(
            "Under XLA, a persistent tape or nested tapes, a loop or a branch cannot pass on the "
            f"gradient of '{table}'. Look the rows up outside it, or use jit_compile=False and one "
            "ordinary tape."
        )
    return tf.math.unsorted_segment_sum(slices.values, slices.indices, shape[0])


def _watch(variable: tf.Variable) -> None:
    """Makes tapes watch the variable, and functions list it, by reading no rows with a stock op."""
    with graphs.outside_control_flow():
        tf.gather(variable, tf.zeros([0], tf.int64))


class _Mailbox:
    """Carries one lookup's slices out of the loops and branches around it.

    They capture `token`, a scalar, in place of the variable. The backward pass appends each
    iteration's slices to lists outside, which are complete once the token's gradient has come out.
    """

    def __init__(self, variable: tf.Variable, open_ids: tf.DType | None) -> None:
        self._shape = [None if open_ids else variable.shape[0], *variable.shape[1:]]
        values = compute_dtype(variable.dtype), [-1, *self._shape[1:]]
        self._fields: list[Any] = [values, (open_ids or tf.int64, [-1])]
        self._lists: list[tf.Tensor] = []  # the handles, in the backward pass being traced
        with graphs.outside_control_flow():
            (self.token,) = attach_gradient([tf.zeros([])], [variable.handle], self._collect)

    def post(self, slices: tf.IndexedSlices) -> tf.Tensor:
        """Appends one iteration's slices to the lists, and returns the token's gradient."""
        with graphs.outside_control_flow():
            handles = [resources.new_variable_at_each_run(tf.variant) for _ in self._fields]
            with tf.control_dependencies(self._empty(handles)):
                self._lists = [tf.raw_ops.Identity(input=handle) for handle in handles]
        posted = []
        inner_handles = map(graphs.captured_at_each_level, self._lists)
        for handle, item in zip(inner_handles, (slices.values, slices.indices), strict=True):
            held = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.variant)
            longer = tf.raw_ops.TensorListPushBack(input_handle=held, tensor=item)
            posted.append(tf.raw_ops.AssignVariableOp(resource=handle, value=longer))
        with tf.control_dependencies(posted):
            return tf.identity(0.0)

    def _empty(self, handles: list[tf.Tensor]) -> list[tf.Operation]:
        emptied = []
        for handle, (dtype, shape) in zip(handles, self._fields, strict=True):
            nothing = tf.raw_ops.EmptyTensorList(
                element_shape=shape, max_num_elements=-1, element_dtype=dtype
            )
            emptied.append(tf.raw_ops.AssignVariableOp(resource=handle, value=nothing))
        return emptied

    def _collect(self, receipts: list[tf.Tensor]) -> list[tf.IndexedSlices | None]:
        """Joins all that was posted into the variable's gradient, once the token's has come out."""
        handles, self._lists = self._lists, []
        if not handles:
            return [None]  # the loss does not depend on this lookup
        with tf.control_dependencies(receipts):
            lists = (tf.raw_ops.ReadVariableOp(resource=h, dtype=tf.variant) for h in handles)
            pairs = zip(lists, self._fields, strict=True)
            values, ids = (concatenated(held, *field) for held, field in pairs)
        # The tape may itself be in a loop, whose next iteration uses the same lists.
        with tf.control_dependencies([values, ids]):
            emptied = self._empty(handles)
        with tf.control_dependencies(emptied):
            ids = tf.identity(ids)
        values.set_shape([None, *self._shape[1:]])
        return [tf.IndexedSlices(values, ids, dense_shape(self._shape))]
