"""Reads what a checkpoint of a model holds, a bundle at a time."""

import hashlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.residual import Residual
from tf_sparse.saving import contents, keyed_pieces, nans, optimizers
from tf_sparse.saving.keyed_pieces import Tensors
from tf_sparse.saving.manifest import COMMON_BUNDLE, Array, Piece
from tf_sparse.tables.fixed.span import FixedSpan
from tf_sparse.tables.keyed.span import KeyedSpan
from tf_sparse.tables.span import Span


class Source(NamedTuple):
    """One bundle that this process writes."""

    bundle: str
    rows: range | None
    read: Callable[[], Tensors]


class Snapshot:
    """The model between two steps. Every process makes one, and uses it within the same turn."""

    def __init__(self, model: keras.Model, processes: Processes) -> None:
        self._processes = processes
        found = optimizers.all_of(model, processes.count)
        self.watch = optimizers.StepWatch(model, found)
        self.found = [entry for entry in found if optimizers.is_saved_with(entry, model)]
        weights, state, self.optimizers, self.holders, self._variables = contents.contents_of(
            model, self.found
        )
        self._check_same_everywhere()
        self.weights, self.state = (list(map(self._as_saved, part)) for part in (weights, state))
        self._arrays = {array.key: array for array in self.weights + self.state}
        # Reading a variable that is summed across workers on reading needs them all.
        self._common = {
            key: tf.convert_to_tensor(self.holders[key])
            for key, array in self._arrays.items()
            if array.piece_rows is None
        }

    def _check_same_everywhere(self) -> None:
        described = repr([(entry.kind, entry.weights, entry.arrays) for entry in self.optimizers])
        if len(set(self._processes.texts(hashlib.sha256(described.encode()).hexdigest()))) > 1:
            raise ValueError(
                "The workers have different optimizers, so they cannot save one checkpoint. This "
                f"one has {[str(entry) for entry in self.optimizers]}."
            )

    def _as_saved(self, array: Array) -> Array:
        if not isinstance(span := self.holders[array.key], KeyedSpan):
            return array
        sharing = self._processes if span.storage.devices.spans_processes else Processes()
        return keyed_pieces.as_saved(array, span, sharing)

    def sources(self) -> Iterator[Source]:
        """Yields this process's bundles, the tables' first. They must be read in this order."""
        is_chief = self._processes.is_chief
        for key, array in self._arrays.items():
            holder = self.holders[key]
            if isinstance(holder, Span) and (is_chief or holder.storage.devices.spans_processes):
                yield from (Source(p.bundle, p.rows, read) for p, read in _reads(array, holder))
        if is_chief:
            yield Source(COMMON_BUNDLE, None, self._common.copy)
        for key, array in self._arrays.items():
            if isinstance(holder := self.holders[key], Residual) and holder.part_count > 1:
                for number, part in holder.parts().items():
                    yield Source(array.part_bundle(number), None, partial(_read_part, key, part))

    def poisoned_by_inf(self, has_diverged: bool) -> set[str]:
        """Returns the keys of the arrays in which inf cannot be there on purpose.

        A weight may be a mask or a running minimum, and its average follows it. So those count only
        if they are trainable, and training has had a loss that was not finite.
        """
        state = [array for array in self.state if array.weight]
        if not has_diverged:
            return {array.key for array in state if "average" not in (array.slot or "")}
        trainable = (key for key, variable in self._variables.items() if variable.trainable)
        return {*trainable, *(array.key for array in state)}

    def nan_in(self, source: Source, tensors: Tensors, finite: Collection[str]) -> str | None:
        """Says where a bundle's tensors hold NaN, or those with the keys in `finite` inf."""
        for key, values in tensors.items():
            if array := self._arrays.get(key):
                ids = keyed_pieces.keys_among(tensors) if array.keyed else source.rows
                if message := nans.find(array.full_name, values, ids, or_inf=key in finite):
                    return message
        return None


def _reads(array: Array, span: Span) -> Iterator[tuple[Piece, Callable[[], Tensors]]]:
    def read(piece: Piece) -> Tensors:
        assert isinstance(span, FixedSpan)
        return {array.key: span.read_from_shard(piece.shard, piece.start, len(piece.rows))}

    if isinstance(span, KeyedSpan):
        return keyed_pieces.reads(array, span)
    return ((p, partial(read, p)) for p in array.pieces() if p.shard in span.storage.variables)


def _read_part(key: str, part: tf.Variable) -> Tensors:
    return {key: part.read_value()}


def raise_any_nan(message: str | None, processes: Processes, outcome: str) -> None:
    """Raises on every process if any has found NaN."""
    if found := next(filter(None, processes.texts(message or "")), None):
        raise nans.NanError(f"{found} {outcome}")


def refuse_nan(model: keras.Model, has_diverged: bool, outcome: str) -> None:
    """Raises if a callback would not save the model. Every process must call this."""
    transport = contents.transport_of(model)
    with transport.between_steps(contents.storages_of(model)):
        snapshot = Snapshot(model, transport.topology.processes)
        with transport.topology.processes.together():
            finite = snapshot.poisoned_by_inf(has_diverged)
            messages = (snapshot.nan_in(each, each.read(), finite) for each in snapshot.sources())
            message = next(filter(None, messages), None)
    raise_any_nan(message, transport.topology.processes, outcome)
