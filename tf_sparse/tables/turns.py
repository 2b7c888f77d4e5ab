"""Lets each update, save, load, export and change of rows see whole tables.

They take turns, so that another thread cannot come between. And a write that is cut short marks
its tables, so that they cannot be saved as if they were whole. Lookups take no turn.
"""

import contextlib
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType

import tensorflow as tf

from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.ops import library
from tf_sparse.ops.host import HOST
from tf_sparse.tables.storage import Storage

# The ops that may write a variable and still have outputs.
_COMPOUND = {"Case", "If", "StatefulPartitionedCall", "While"}

# Ctrl-C is last, so that its handler is put back only once the others are.
_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)

# The thread that has its turn at a storage, by the storage's number. A traced update is not listed.
_threads: dict[int, int] = {}


@contextlib.contextmanager
def _in_this_process() -> Iterator[None]:
    """Places ops on this process's CPU, whatever job or device the caller has chosen."""
    with tf.device(None), tf.device(HOST):
        yield


@contextlib.contextmanager
def between_steps(storages: Iterable[Storage]) -> Iterator[None]:
    """Waits until nobody else has a turn at the storages, and holds others off during the block.

    A thread may enter it again. Steps of stock optimizers, and those under XLA, take no turn.
    """
    thread = threading.get_ident()
    numbers = sorted({s.number for s in storages if _threads.get(s.number) != thread})
    if not numbers:
        yield
        return
    turn = None
    try:
        with uninterrupted(), tf.init_scope(), _in_this_process():
            turn = library.kernels.tf_sparse_take_turn(numbers)
            _threads.update(dict.fromkeys(numbers, thread))
        yield
    finally:
        with uninterrupted():
            for number in numbers if turn is not None else []:
                del _threads[number]
            turn = None  # which ends it


@contextlib.contextmanager
def of_update(storages: Sequence[Storage], after: tf.Operation | None) -> Iterator[None]:
    """Makes the ops of the block, which update the storages, run in one turn.

    In a graph the turn begins only once `after` has run. Eagerly, Ctrl-C waits too.
    """
    if not storages or compiling_with_xla():
        yield
    elif tf.executing_eagerly():
        with between_steps(storages), uninterrupted():
            yield
    else:
        # These come after all earlier writes in the graph. Otherwise a later update could take the
        # turn, and then wait for an earlier one that needs it.
        earlier = []
        for variable in (next(iter(storage.variables.values())) for storage in storages):
            with tf.device(variable.device):
                earlier.append(tf.raw_ops.VariableShape(input=variable.handle))
        with tf.control_dependencies([after, *earlier]), _in_this_process():
            turn = library.kernels.tf_sparse_take_turn([storage.number for storage in storages])
        first = len(turn.graph.get_operations())
        with tf.control_dependencies([turn]):
            yield
        writes = list(filter(_may_write, turn.graph.get_operations()[first:]))
        with tf.control_dependencies(writes), _in_this_process():
            library.kernels.tf_sparse_end_turn(turn)


def _may_write(op: tf.Operation) -> bool:
    """Whether the turn must outlast the op. Waiting for a read would run it even if unused."""
    return op.op_def.is_stateful and (not op.outputs or op.type in _COMPOUND)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back Python's handlers of Ctrl-C and of a scheduler's signals until the block ends.

    They may raise or save, and run only in the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: found for number in _SIGNALS if callable(found := signal.getsignal(number))}
    received: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            signal.signal(number, received.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, handler in handlers.items():
            if number in received:
                handler(number, received[number])


@contextlib.contextmanager
def overwriting(storages: Iterable[Storage], action: str, whole: bool = True) -> Iterator[None]:
    """Marks the storages as half written unless the block ends normally.

    If it writes them `whole`, it also clears the mark of an earlier write that was cut short.
    """
    earlier = {storage: None if whole else storage.half_written_by for storage in storages}
    for storage in earlier:
        storage.half_written_by = storage.half_written_by or action
    yield
    with uninterrupted():
        for storage, mark in earlier.items():
            storage.half_written_by = mark


@contextlib.contextmanager
def rewriting(storages: Sequence[Storage], action: str, whole: bool = True) -> Iterator[None]:
    """Guards a write from memory: takes the turn, holds Ctrl-C back, and is `overwriting`."""
    with between_steps(storages), uninterrupted(), overwriting(storages, action, whole):
        yield


def require_whole(storages: Iterable[Storage], action: str) -> None:
    """Raises if a write of one of them was cut short. `action` is a word such as "saved"."""
    for storage in storages:
        if storage.half_written_by:
            raise ValueError(
                f"'{storage.path}' cannot be {action}, because `{storage.half_written_by}` stopped "
                "part of the way through, and left it half written. Load a checkpoint first."
            )
