"""Writes a checkpoint. Each process writes its own shards, and the chief then commits."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial

import keras
import tensorflow as tf

from tf_sparse.cluster.processes import Processes
from tf_sparse.cluster.remainder import Remainder
from tf_sparse.saving import contents, encoders, files, folder, keyed_pieces, shipments
from tf_sparse.saving.contents import Holder
from tf_sparse.saving.manifest import COMMON_BUNDLE, Array, Manifest, Piece, Score
from tf_sparse.saving.progress import with_progress
from tf_sparse.storage.keyed_span import KeyedSpan
from tf_sparse.storage.row_span import TableSpan


def save_checkpoint(
    model: keras.Model, directory: str | os.PathLike[str], *, verbose: bool = True
) -> None:
    """Saves the model's weights and its optimizer's state. Every worker must call this.

    An earlier checkpoint in `directory` stays whole until this one is, and is then deleted. Any
    other files there are left alone.

    Args:
        model: A built Keras model.
        directory: Any path that `tf.io.gfile` takes. All workers must see the same folder there.
        verbose: Whether a large checkpoint shows a progress bar.
    """
    save(model, files.checked_path(directory), verbose)


def save(
    model: keras.Model,
    directory: str,
    verbose: bool,
    epoch: int | None = None,
    score: Score | None = None,
) -> None:
    contents.check_built(model)
    transport = contents.transport_of(model)
    transport.finish_steps()
    processes, optimizer = transport.processes, getattr(model, "optimizer", None)
    optimizer = optimizer if optimizer and optimizer.built else None
    weights, state, holders, _ = contents.contents_of(model, optimizer)
    weights, state = (
        [_as_saved(a, holders[a.key], processes) for a in part] for part in (weights, state)
    )
    generation = processes.from_chief(folder.new_generation())
    with processes.together():
        kind = contents.optimizer_kind(optimizer) if optimizer else None
        fingerprints = encoders.fingerprints(model) if processes.is_chief else []
        records = shipments.within({array.key: holders[array.key] for array in weights})
        shipped = [record.shipment for record in records]
        manifest = Manifest(generation, weights, state, kind, epoch, fingerprints, score, shipped)
        if processes.is_chief:
            folder.check_free_to_save(directory)
            folder.remove_unused_generations(directory)

    try:
        _write(manifest, holders, records, directory, processes, verbose and processes.is_chief)
    except Exception:
        if processes.is_chief:
            with contextlib.suppress(OSError, tf.errors.OpError):  # the next save tries again
                folder.remove_unused_generations(directory)
        raise


def _as_saved(array: Array, holder: Holder, processes: Processes) -> Array:
    if not isinstance(holder, KeyedSpan):
        return array
    sharing = processes if holder.array.devices.spans_processes else Processes()
    return keyed_pieces.as_saved(array, holder, sharing.add_up)


def _piece_writes(array: Array, span: TableSpan, data: str) -> Iterator[Callable[[], None]]:
    def write(piece: Piece) -> None:
        rows = span.read_from_shard(piece.shard, piece.start, len(piece.rows))
        files.write(data, piece.bundle, {array.key: rows}, piece.rows)

    if isinstance(span, KeyedSpan):
        return keyed_pieces.writes(array, span, data)
    return (partial(write, own) for own in array.pieces() if own.shard in span.array.variables)


def _write(
    manifest: Manifest,
    holders: dict[str, Holder],
    records: list[shipments.Record],
    directory: str,
    processes: Processes,
    verbose: bool,
) -> None:
    data, arrays = (
        tf.io.gfile.join(directory, manifest.generation),
        manifest.model + manifest.optimizer,
    )
    # Reading a variable that is summed across workers on reading needs them all.
    common = {a.key: tf.convert_to_tensor(holders[a.key]) for a in arrays if a.piece_rows is None}
    own_pieces = [
        write
        for array in arrays
        if isinstance(span := holders[array.key], TableSpan)
        and (processes.is_chief or span.array.devices.spans_processes)
        for write in _piece_writes(array, span, data)
    ]
    with processes.together():
        tf.io.gfile.makedirs(data)
        if processes.is_chief:
            files.write(data, COMMON_BUNDLE, common)
            shipments.write(data, records)
        for write in with_progress(own_pieces, "piece saved", verbose):
            write()
        for array in arrays:
            if isinstance(remainder := holders[array.key], Remainder) and remainder.part_count > 1:
                for number, part in remainder.parts().items():
                    files.write(data, array.part_bundle(number), {array.key: part.read_value()})
    with processes.together():
        if processes.is_chief:
            _check_all_written(manifest, data)
            manifest.commit(directory)
            folder.remove_unused_generations(directory)


def _check_all_written(manifest: Manifest, data: str) -> None:
    present = files.listing(data)
    for array in manifest.model + manifest.optimizer:
        for bundle in array.bundles():
            if not present.issuperset(files.names_of(bundle)):
                raise FileNotFoundError(
                    f"The chief cannot see {bundle} in {data}, which another worker wrote. "
                    "All workers must save to one folder on a shared file system."
                )
