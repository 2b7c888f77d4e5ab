"""Checkpoints that each process writes its own part of, and that load under any sharding."""

import math
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.saving import contents, files
from tf_sparse.saving import manifest as manifests
from tf_sparse.saving.contents import TableRows
from tf_sparse.saving.manifest import COMMON_BUNDLE, GENERATION, Array, Manifest, Piece

T = TypeVar("T")

_PIECE_BYTES = 1 << 25
# Fewer pieces than this take seconds, and get no progress bar.
_PIECES_FOR_PROGRESS = 32


def save_checkpoint(model: keras.Model, directory: str | os.PathLike[str]) -> None:
    """Saves the model's weights and its optimizer's state. Every worker must call this.

    An earlier checkpoint in `directory` stays whole until this one is, and is then deleted.

    Args:
        model: A built Keras model.
        directory: Any path that `tf.io.gfile` takes. All workers must see the same folder there.
    """
    save(model, os.fspath(directory), epoch=None)


def load_checkpoint(model: keras.Model, directory: str | os.PathLike[str]) -> None:
    """Loads what `save_checkpoint` wrote, under any sharding. Every worker must call this.

    The model must have the same structure; its names may differ, but for those of a collection's
    tables. A table may have a larger `input_dim`, and its new rows then stay as they are. A
    compiled model also gets the optimizer's state. Every file is checked before anything is
    written.

    Args:
        model: A built Keras model.
        directory: The path that was given to `save_checkpoint`.
    """
    load(model, os.fspath(directory))


def _with_progress(work: Sequence[T], title: str, workers: Processes) -> Iterator[T]:
    shown = len(work) >= _PIECES_FOR_PROGRESS and workers.is_chief
    bar = keras.utils.Progbar(len(work), verbose=int(shown), unit_name=title)
    for done, item in enumerate(work, 1):
        yield item
        bar.update(done)


def _describe(part: str, entries: Sequence[Any]) -> list[Array]:
    arrays = []
    for i, entry in enumerate(entries):
        layout: dict[str, Any] = {}
        if isinstance(entry, TableRows):
            row_bytes = max(math.prod(entry.shape[1:]), 1) * entry.span.array.dtype.size
            layout = {
                "piece_rows": max(_PIECE_BYTES // row_bytes, 1),
                "shards": entry.span.section.partition.shards,
                "boundaries": entry.span.section.partition.boundaries,
                "table": entry.span.section.name,
            }
        elif isinstance(entry, Remainder):
            layout = {"parts": entry.part_count}
        arrays.append(Array(f"{part}{i}", entry.path, entry.dtype, list(entry.shape), **layout))
    return arrays


def save(model: keras.Model, directory: str, epoch: int | None) -> None:
    transport = contents.transport_of(model)
    transport.finish_steps()
    workers = transport.processes
    chief = workers.is_chief
    optimizer = getattr(model, "optimizer", None)
    state = contents.optimizer_arrays(optimizer) if optimizer and optimizer.built else []
    weights = contents.model_arrays(model)
    manifest = Manifest(
        workers.from_chief(f"data-{uuid.uuid4().hex}"),
        _describe("model", weights),
        _describe("optimizer", state),
        contents.optimizer_kind(optimizer) if state else None,
        epoch,
    )
    folder = tf.io.gfile.join(directory, manifest.generation)
    pairs = list(zip(manifest.model + manifest.optimizer, weights + state, strict=True))

    # Reading a variable that is summed across workers on reading needs them all.
    common = {a.key: tf.convert_to_tensor(v) for a, v in pairs if a.piece_rows is None}
    with workers.together():
        tf.io.gfile.makedirs(folder)
        if chief:
            files.write(folder, COMMON_BUNDLE, common)
        own = [
            (array, piece, entry.span)
            for array, entry in pairs
            if isinstance(entry, TableRows) and (chief or entry.span.array.devices.spans_processes)
            for piece in array.pieces()
            if piece.shard in entry.span.array.variables
        ]
        for array, piece, span in _with_progress(own, "piece saved", workers):
            files.write(
                folder,
                piece.bundle,
                {array.key: span.read_from_shard(piece.shard, piece.start, len(piece.rows))},
            )
        for array, bundle, part in _own_parts(pairs):
            files.write(folder, bundle, {array.key: part.read_value()})
    with workers.together():
        if chief:
            _check_all_written(manifest, folder)
            manifest.commit(directory)
            _remove_generations(directory, keep=manifest.generation)


def _own_parts(pairs: Sequence[tuple[Array, Any]]) -> list[tuple[Array, str, tf.Variable]]:
    """On as many replicas as saved it, each gets its own remainder back, and resumes exactly."""
    return [
        (array, array.part_bundles()[number], part)
        for array, entry in pairs
        if isinstance(entry, Remainder) and array.parts == entry.part_count > 1
        for number, part in entry.parts().items()
    ]


def _check_all_written(manifest: Manifest, folder: str) -> None:
    present = set(tf.io.gfile.listdir(folder))
    for array in manifest.model + manifest.optimizer:
        for bundle in [*(piece.bundle for piece in array.pieces()), *array.part_bundles()]:
            if not present.issuperset(map(os.path.basename, files.paths(folder, bundle))):
                raise FileNotFoundError(
                    f"The chief cannot see {bundle} in {folder}, which another worker wrote. "
                    "All workers must save to one folder on a shared file system."
                )


def _remove_generations(directory: str, keep: str | None) -> None:
    for name in (entry.rstrip("/") for entry in tf.io.gfile.listdir(directory)):
        if GENERATION.fullmatch(name) and name != keep:
            tf.io.gfile.rmtree(tf.io.gfile.join(directory, name))


def remove(directory: str) -> None:
    """Deletes a checkpoint, and its folder unless something else is in it."""
    if tf.io.gfile.exists(manifests.path(directory)):
        tf.io.gfile.remove(manifests.path(directory))
        _remove_generations(directory, keep=None)
        if not tf.io.gfile.listdir(directory):
            tf.io.gfile.rmtree(directory)


def _match(part: str, arrays: list[Array], entries: list[Any]) -> list[tuple[Array, Any]]:
    """By order, among the arrays of one table's name and among those of none."""
    groups: dict[str | None, tuple[list[Array], list[Any]]] = defaultdict(lambda: ([], []))
    for array in arrays:
        groups[array.table][0].append(array)
    for entry in entries:
        groups[contents.table_name(entry)][1].append(entry)
    pairs: list[tuple[Array, Any]] = []
    for table, (saved, own) in groups.items():
        if len(saved) != len(own):
            raise ValueError(
                f"The {part} has {len(own)} arrays{f' for the table {table!r}' if table else ''}, "
                f"but the checkpoint has {len(saved)} for it. Its structure and options must be "
                "those that were saved."
            )
        pairs += zip(saved, own, strict=True)
    for array, entry in pairs:
        shape, old = tuple(entry.shape), tuple(array.shape)
        grew = isinstance(entry, TableRows) and old[1:] == shape[1:] and () < old[:1] < shape[:1]
        if entry.dtype != array.dtype or (old != shape and not grew):
            raise ValueError(
                f"'{entry.path}' is {entry.dtype} of shape {shape}, but the checkpoint has "
                f"'{array.name}' in its place, which is {array.dtype} of shape {old}."
            )
    return pairs


def _pairs(model: keras.Model, manifest: Manifest) -> list[tuple[Array, Any]]:
    pairs = _match("model", manifest.model, contents.model_arrays(model))
    optimizer = getattr(model, "optimizer", None)
    if optimizer is None or not manifest.optimizer:
        return pairs
    if not optimizer.built:
        with model.distribute_strategy.scope():
            optimizer.build(model.trainable_variables)
    if contents.optimizer_kind(optimizer) != manifest.optimizer_kind:
        raise ValueError(
            f"The checkpoint has the state of {manifest.optimizer_kind}, but the model's optimizer "
            f"is {contents.optimizer_kind(optimizer)}. For the weights alone, "
            "load before `compile`."
        )
    state = contents.optimizer_arrays(optimizer)
    if not manifest.has_remainders:  # compression may begin at any time
        state = [entry for entry in state if not isinstance(entry, Remainder)]
    return pairs + _match("optimizer", manifest.optimizer, state)


def _read(folder: str, array: Array, piece: Piece | None) -> tf.Tensor:
    shape = (len(piece.rows), *array.shape[1:]) if piece else tuple(array.shape)
    return files.read(
        folder, piece.bundle if piece else COMMON_BUNDLE, array.key, array.dtype, shape
    )


def load(model: keras.Model, directory: str) -> Manifest:
    transport = contents.transport_of(model)
    transport.finish_steps()
    workers = transport.processes
    workers.wait_for_all()
    with workers.together():
        manifest = Manifest.read(directory)
    folder = tf.io.gfile.join(directory, manifest.generation)

    with workers.together():
        pairs = _pairs(model, manifest)
        work = [
            (array, variable, piece)
            for array, variable in pairs
            for piece in (array.pieces() if array.piece_rows else [None])
            if not (piece and isinstance(variable, TableRows))
            or variable.span.holds_any(piece.rows)
        ]
        # Reading twice is the price of leaving the model as it was, with no second copy of it.
        for array, _, piece in _with_progress(work, "piece checked", workers):
            _read(folder, array, piece)
        parts = [
            (part, files.read(folder, bundle, array.key, array.dtype, tuple(array.shape)))
            for array, bundle, part in _own_parts(pairs)
        ]

    with workers.together():
        for array, variable, piece in _with_progress(work, "piece loaded", workers):
            if isinstance(variable, TableRows):
                variable.span.write_rows(
                    piece.rows if piece else range(array.shape[0]), _read(folder, array, piece)
                )
                variable.span.array.notify_written()
            elif piece is None:
                variable.assign(_read(folder, array, None))
        for array, variable in pairs:
            if array.piece_rows and not isinstance(variable, TableRows):
                whole = np.empty(array.shape, tf.as_dtype(array.dtype).as_numpy_dtype)
                for piece in array.pieces():
                    whole[piece.rows.start : piece.rows.stop : piece.rows.step] = _read(
                        folder, array, piece
                    )
                variable.assign(whole)
        for part, values in parts:
            part.assign(values)
        for optimizer in contents.unwrapped(getattr(model, "optimizer", None)):
            if isinstance(optimizer, StatefulOptimizer):
                state_of(optimizer).forget_unsaved(remainders=not manifest.has_remainders)
    return manifest
