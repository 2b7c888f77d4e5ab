"""Loads a checkpoint: matches its arrays with the model's, checks every file, and then writes."""

import os
import warnings

import keras
import tensorflow as tf

from tf_sparse.internals.models import all_layers
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.saving import contents, encoders, files, shipments, slots
from tf_sparse.saving.contents import Contents
from tf_sparse.saving.manifest import Manifest
from tf_sparse.saving.matching import Matching
from tf_sparse.saving.names import named_by_path
from tf_sparse.saving.reader import Reader
from tf_sparse.saving.report import LoadReport


def load_checkpoint(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    optimizer: bool = True,
    skip_mismatch: bool = False,
    verbose: bool = True,
) -> LoadReport:
    """Loads what `save_checkpoint` wrote, under any sharding. Every worker must call this.

    A weight whose layer you named takes the saved array of that name, and the rest match in order.
    A table may have more rows than were saved, which stay as they are, or another `table_dtype`.
    Every file is checked before anything is written.

    Args:
        model: A built Keras model.
        directory: The path that was given to `save_checkpoint`.
        optimizer: Whether a compiled model also gets the optimizer's state. That includes the
            learning rate, unless either optimizer has a schedule.
        skip_mismatch: Whether to load what fits, and leave the rest of the model as it is.
            Otherwise an array that was added, dropped or reshaped is an error.
        verbose: Whether a large checkpoint shows progress bars.

    Returns:
        A report, with lists of names in `loaded`, `skipped` and `unused`. It prints as a table.
    """
    contents.check_built(model)
    directory, transport = files.checked_path(directory), contents.transport_of(model)
    transport.finish_steps()
    processes = transport.processes
    processes.wait_for_all()
    with processes.together():
        manifest = Manifest.read(directory)

    with processes.together():
        matching = Matching(skip_mismatch)
        own = _match_weights(manifest, model, matching)
        if optimizer and getattr(model, "optimizer", None):
            own = _match_state(manifest, model, matching)
        pairs = [(source, own.holders[key]) for key, source in matching.sources.items()]
        data = tf.io.gfile.join(directory, manifest.generation)
        reader = Reader(manifest, data, pairs, verbose and processes.is_chief)
        # Reading twice is the price of leaving the model as it was, with no second copy of it.
        reader.check()
        loaded = {source.key: holder for source, holder in pairs}
        records = shipments.read(data, manifest.shipments, loaded, processes.is_chief)
        for key, source in reader.keyed.items():
            if remark := source.check_capacity(skip_mismatch):
                matching.remarks[key] = remark
        _warn(manifest, model, matching)

    with processes.together():
        for inner in contents.unwrapped(getattr(model, "optimizer", None)):
            if isinstance(inner, StatefulOptimizer):
                state_of(inner).forget_unsent()
        reader.write()
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # it computes with copies of its weights
    shipments.adopt(records)
    return LoadReport(matching, manifest.model + manifest.optimizer, own.weights + own.state)


def _match_weights(manifest: Manifest, model: keras.Model, matching: Matching) -> Contents:
    own = contents.contents_of(model, None)
    saved, weights = manifest.model, own.weights
    if manifest.version == 1:
        saved, weights = named_by_path(saved, model), named_by_path(weights, model)
    matching.match_weights(saved, weights)
    # Version 1 was written to be matched by order. A collection's tables always went by name.
    in_order = zip(*([a for a in own if not a.table] for own in (saved, weights)), strict=False)
    moved = [new.name for old, new in in_order if matching.sources.get(new.key, old) is not old]
    if manifest.version == 1 and moved and not matching.skip_mismatch:
        warnings.warn(
            f"The layers are in another order than in this checkpoint, so {moved} are matched by "
            "their layers' names. If the names were changed and not the order, change them back.",
            stacklevel=3,
        )
    return own


def _match_state(manifest: Manifest, model: keras.Model, matching: Matching) -> Contents:
    """Builds the optimizer if there is state for it."""
    optimizer, saved = model.optimizer, manifest.optimizer
    if saved and not optimizer.built:
        with model.distribute_strategy.scope():
            optimizer.build(model.trainable_variables)
    own = contents.contents_of(model, optimizer if optimizer.built else None)
    if not saved:
        matching.reasons |= {array.key: "no optimizer was saved" for array in own.state}
    elif (kind := contents.optimizer_kind(optimizer)) != manifest.optimizer_kind:
        matching.refuse_state(own.state, manifest.optimizer_kind, kind)
    else:
        if manifest.version == 1:
            trained = {source.key for key, source in matching.sources.items() if key in own.trained}
            saved = slots.with_weights(saved, manifest.model, trained)
        matching.match_state(saved, own.state, own.trained)
    return own


def _warn(manifest: Manifest, model: keras.Model, matching: Matching) -> None:
    if matching.renamed:
        warnings.warn(
            f"Loading by order, though the names differ: {', '.join(matching.renamed)}. If these "
            "layers were not just renamed, pass skip_mismatch=True to leave them as they are.",
            stacklevel=3,
        )
    for change in encoders.changes(manifest.encoders, model):
        warnings.warn(
            f"{change}, so old ids would now read other rows of its table. Keep the saved "
            "settings and vocabulary, and only append to that. Or call the table's `reset_rows`.",
            stacklevel=3,
        )
