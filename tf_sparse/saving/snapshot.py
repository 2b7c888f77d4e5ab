"""Reads what a checkpoint of a model holds, a bundle at a time."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import keras
import tensorflow as tf

from tf_sparse.cluster.compression import Residual
from tf_sparse.cluster.processes import Processes
from tf_sparse.saving import contents, optimizers
from tf_sparse.saving.manifest import Array
from tf_sparse.tables import nans
from tf_sparse.tables.saved import COMMON_BUNDLE, Tensors
from tf_sparse.tables.span import Span


class Dumped(NamedTuple):
    """The contents of one bundle."""

    bundle: str
    tensors: Tensors
    rows: range | None = None  # of the array, if the bundle is a piece of one


class Snapshot:
    """The model between two steps. Every process makes one, and uses it within the same turn."""

    def __init__(self, model: keras.Model, processes: Processes) -> None:
        self._processes = processes
        found = optimizers.all_of(model, processes.count)
        self.watch = optimizers.StepWatch(model, found)
        self.found = [entry for entry in found if optimizers.is_saved_with(entry, model)]
        described = contents.contents_of(model, self.found)
        weights, state, self.optimizers, self.holders, self._variables = described
        self._check_same_optimizers()
        self.weights, self.state = (list(map(self._measured, part)) for part in (weights, state))
        self._arrays = {array.key: array for array in self.weights + self.state}
        # Reading a sync-on-read variable is a collective op, so every worker must do it.
        self._common = {
            key: tf.convert_to_tensor(self.holders[key])
            for key, array in self._arrays.items()
            if array.piece_rows is None
        }
        self._tables = [  # those of which this process saves some pieces
            (array, span)
            for key, array in self._arrays.items()
            if isinstance(span := self.holders[key], Span)
            if processes.is_chief or span.storage.devices.spans_processes
        ]

    def _check_same_optimizers(self) -> None:
        described = repr([(entry.kind, entry.weights, entry.arrays) for entry in self.optimizers])
        if self._processes.first_difference([described]):
            raise ValueError(
                "The workers have different optimizers, so they cannot save one checkpoint. This "
                f"one has {[str(entry) for entry in self.optimizers]}."
            )

    def _measured(self, array: Array) -> Array:
        """Returns the array with the fields that depend on what its table holds now."""
        if not isinstance(span := self.holders[array.key], Span):
            return array
        sharing = self._processes if span.storage.devices.spans_processes else Processes()
        return dataclasses.replace(array, **span.measured_fields(sharing))

    def count_pieces(self) -> int:
        """Returns how many of the bundles that `dump` yields are pieces of tables."""
        return sum(len(span.pieces_to_dump(array)) for array, span in self._tables)

    def dump(self) -> Iterator[Dumped]:
        """Yields the bundles that this process saves. Each is emptied when the next is read."""
        if self._processes.is_chief:  # first, for the reason in nans.py
            yield Dumped(COMMON_BUNDLE, self._common)
        for array, span in self._tables:
            for piece, tensors in span.dump(array):
                yield Dumped(piece.bundle, tensors, piece.rows)
                tensors.clear()  # so that only one piece is in memory
        for key, array in self._arrays.items():
            if isinstance(holder := self.holders[key], Residual) and holder.part_count > 1:
                for number, part in holder.parts().items():
                    yield Dumped(array.part_bundle(number), {key: part.read_value()})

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

    def nan_in(self, dumped: Dumped, finite: Collection[str]) -> str | None:
        """Says where a bundle holds NaN. For the arrays whose keys are in `finite`, inf counts."""
        for key, values in dumped.tensors.items():
            if array := self._arrays.get(key):
                ids = array.ids_in(dumped.tensors, dumped.rows)
                if message := nans.find(array.full_name, values, ids, or_inf=key in finite):
                    return message
        return None


def raise_any_nan(message: str | None, processes: Processes, outcome: str) -> None:
    if found := next(filter(None, processes.texts(message or "")), None):
        raise nans.NanError(f"{found} {outcome}")


def refuse_nan(model: keras.Model, has_diverged: bool, outcome: str) -> None:
    """Raises if a callback would not save the model. Every process must call this."""
    with contents.between_steps(model) as processes:
        snapshot = Snapshot(model, processes)
        with processes.together():
            finite = snapshot.poisoned_by_inf(has_diverged)
            messages = (snapshot.nan_in(dumped, finite) for dumped in snapshot.dump())
            message = next(filter(None, messages), None)
    raise_any_nan(message, processes, outcome)
