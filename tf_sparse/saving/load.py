"""Loads a checkpoint: matches its arrays with the model's, checks every file, and then writes."""

import contextlib
import os
import warnings
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_sparse.compat.keras.models import all_layers, has_call
from tf_sparse.layers.base import TableLayer
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.saving import contents, encoders, files, history, locks, optimizers, shipments
from tf_sparse.saving.encoders import weights_fed_by
from tf_sparse.saving.filling import Filling, given_in
from tf_sparse.saving.manifest import Manifest
from tf_sparse.saving.matching import LoadReport, Matching
from tf_sparse.saving.names import named_by_path
from tf_sparse.saving.reader import Reader
from tf_sparse.tables import trainers
from tf_sparse.tables.shard import Shard


def load_checkpoint(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    optimizer: bool | keras.Optimizer | Sequence[keras.Optimizer] = True,
    skip_mismatch: bool = False,
    verbose: bool = True,
) -> LoadReport:
    """Loads what `save_checkpoint` wrote, under any sharding. Every worker must call this.

    A weight whose layer you named takes the saved array of that name. The rest match in order if
    the whole model fits in order. A table may have more rows than were saved, which stay as they
    are, or another `table_dtype`. Every file is checked before anything is written.
    :doc:`/docs/checkpoints` has the rules for a model that has changed.

    Args:
        model: A built Keras model.
        directory: The path that was given to `save_checkpoint`.
        optimizer: Which optimizers get their saved state: True for those that the model is compiled
            with, holds or has been trained by, False for none, or else an optimizer or a list of
            them. True leaves out one that the model does not hold and that also trains other
            weights. The state includes the learning rate, unless either side has a schedule.
        skip_mismatch: Whether to load what fits, and leave the rest of the model as it is.
            Otherwise it is an error if an array was added, dropped, reshaped or renamed, or if a
            vocabulary has changed the ids of a table.
        verbose: Whether a large checkpoint shows progress bars.

    Returns:
        A `LoadReport`, with lists of names in `loaded`, `skipped` and `unused`. It prints as a
        table.

    Raises:
        TypeError: `model`, `directory` or `optimizer` is of another type.
        ValueError: The model is not built or does not fit, or a file is damaged.
        FileNotFoundError: The folder holds no checkpoint, or one of its files is missing.
        RuntimeError: Another thread trained the model meanwhile, in steps that do not wait.

    Example:
        >>> import keras, tf_sparse
        >>> def make_model(start, shards):
        ...     items = tf_sparse.DistEmbedding(3, 1, start, num_shards=shards, name="items")
        ...     return keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> tf_sparse.save_checkpoint(make_model("ones", shards=2), "checkpoint")
        >>> model = make_model("zeros", shards=3)
        >>> report = tf_sparse.load_checkpoint(model, "checkpoint")
        >>> model.get_layer("items").get_table().tolist()
        [[1.0], [1.0], [1.0]]
    """
    _build_tables_if_never_called(model)
    contents.check_built(model)
    directory, given = files.checked_path(directory), given_in(optimizer)
    with contents.between_steps(model) as processes, contextlib.ExitStack() as held:
        with processes.together():
            if processes.is_chief:
                held.enter_context(locks.reading(directory))
        with processes.together():
            manifest = Manifest.read(directory)

        with processes.together():
            matching = _match_weights(manifest, model, skip_mismatch)
            state = Filling(manifest, model, given, matching, processes.count)
            current, watch = state.contents, optimizers.StepWatch(model, state.considered)
            pairs = [(source, current.holders[key]) for key, source in matching.sources.items()]
            data = tf.io.gfile.join(directory, manifest.generation)
            reader = Reader(manifest, data, pairs, verbose and processes.is_chief)
            # Reading twice is the price of leaving the model as it was, with no second copy of it.
            reader.check()
            loaded = {source.key: holder for source, holder in pairs}
            records = shipments.read(data, manifest.shipments, loaded, processes.is_chief)
            for key, loader in reader.loaders.items():
                matching.notes[key] = loader.check_size(skip_mismatch)
            watch.check("loaded", "Nothing was loaded.")

        saved_state = {array.key for array in manifest.optimizer}
        weights = [(array, holder) for array, holder in pairs if array.key not in saved_state]
        with history.loading(weights, [v for filled in state.filled for v in filled.variables]):
            with processes.together():
                _write(model, reader, state, watch)
            history.unclaimed[model], history.runs[model] = state.unclaimed, manifest.run
            shipments.adopt(records, model, len(manifest.model))
    return LoadReport(matching, manifest.arrays, current.weights + current.state)


def _build_tables_if_never_called(model: object) -> None:
    """Builds the tables of a model that has only a `train_step`. They need no input shape."""
    if isinstance(model, keras.Model) and not model.built and not has_call(model):
        for layer in all_layers(model):
            if isinstance(layer, TableLayer) and not layer.built:
                layer.build(None)


def _match_weights(manifest: Manifest, model: keras.Model, skip_mismatch: bool) -> Matching:
    """Pairs the saved weights with the model's, except those whose ids have changed meaning."""
    matching, current = Matching(skip_mismatch), contents.contents_of(model, None)
    saved, weights = manifest.model, current.weights
    if manifest.version == 1:
        saved, weights = named_by_path(saved, model), named_by_path(weights, model)
    other_ids = {
        array.key: change
        for layer, change in encoders.changes(manifest.encoders, model)
        for array in weights_fed_by(layer, model, current)
    }
    matching.match_weights(saved, weights, other_ids)
    # Version 1 was written to be matched by order. A collection's tables always went by name.
    in_order = zip(*([a for a in side if not a.table] for side in (saved, weights)), strict=False)
    moved = [new.name for old, new in in_order if matching.sources.get(new.key, old) is not old]
    if manifest.version == 1 and moved and not skip_mismatch:
        warnings.warn(
            f"The layers are in another order than in this checkpoint, so {moved} are matched by "
            "their layers' names. If the names were changed and not the order, change them back.",
            stacklevel=3,
        )
    return matching


def _write(model: keras.Model, reader: Reader, state: Filling, watch: optimizers.StepWatch) -> None:
    """Writes the arrays, and brings up to date whatever depended on the old values."""
    for optimizer, _ in (*optimizers.known_to(model), *state.considered):
        for inner in optimizers.unwrapped(optimizer):
            if isinstance(inner, StatefulOptimizer):
                state_of(inner).forget_unsent()
    reader.write(before_counters=lambda: watch.check("loaded", "Its weights are now a mixture."))
    trainers.note_compiled(model)
    for optimizer in state.filled:  # so that a save finds it, even before its next step
        for variable in optimizers.variables_of(optimizer):
            if isinstance(variable, Shard):
                variable.storage.optimizers[optimizer] = None
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()  # it computes with copies of its weights
