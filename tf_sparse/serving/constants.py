"""Notices a change to what an export holds in its graph, which no change file can bring."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tf_sparse.compat.keras.models import all_layers
from tf_sparse.saving import encoders
from tf_sparse.saving.manifest import Shipment
from tf_sparse.saving.names import given_name
from tf_sparse.serving import blueprint
from tf_sparse.serving.tables import sources_of


def _described(model: keras.Model) -> Iterator[tuple[str, object]]:
    for encoder in encoders.fingerprints(model):
        yield encoder.name, (encoder.settings, encoder.vocabulary_hash)
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            yield layer.name, [np.asarray(part).tolist() for part in (layer.mean, layer.variance)]
    for source in sources_of(model):
        table = source.tables.options[source.table]
        yield source.name, (table.combiner, table.mask_zero, table.out_of_range)


def hashes(model: keras.Model) -> list[list[str]]:
    """Returns the name of each table and each layer with a vocabulary or statistics, and a hash."""
    return [
        [name, hashlib.sha256(repr(value).encode()).hexdigest()[:16]]
        for name, value in _described(model)
    ]


def check_unchanged(shipment: Shipment, layers: Sequence[str], model: keras.Model) -> None:
    """Raises if the model, which `layers` describe, is not the one that was exported.

    A shipment that an older version began has only the `hashes`, until its next change file.
    """
    options = blueprint.changes(shipment.layers, layers)
    if names := list(options) or _changed(shipment.constants, model):
        details = "".join(f" In '{name}': {', '.join(keys)}." for name, keys in options.items())
        raise ValueError(
            f"The vocabulary, statistics or options of {names} have changed since the export."
            f"{details} A change file holds only weights. Call tf_sparse.export again."
        )


def _changed(exported: Sequence[Sequence[str]], model: keras.Model) -> list[str]:
    """A layer goes by its name only if the user gave it, since Keras's differ from run to run."""
    current = hashes(model)
    made_up = {layer.name for layer in all_layers(model) if not given_name(layer)}
    given = {name for name, _ in current if made_up.isdisjoint(name.split("/"))}
    gone = Counter(digest for _, digest in exported) - Counter(digest for _, digest in current)
    return [
        name
        for name, digest in exported
        if [name, digest] not in current and (digest in gone or name in given)
    ]
