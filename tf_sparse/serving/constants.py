"""Notices a change to what an export holds in its graph, which no change file can bring."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from tf_sparse.internals.models import all_layers
from tf_sparse.saving import encoders
from tf_sparse.serving.tables import sources_of


def _described(model: keras.Model) -> Iterator[tuple[str, object]]:
    for own in encoders.fingerprints(model):
        yield own.name, (own.settings, own.vocabulary_hash)
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            yield layer.name, [np.asarray(own).tolist() for own in (layer.mean, layer.variance)]
    for source in sources_of(model):
        table = source.tables.options[source.table]
        yield source.name, (table.combiner, table.mask_zero, table.out_of_range)


def hashes(model: keras.Model) -> list[list[str]]:
    """Returns the name of each such layer, with a hash of its constants."""
    return [
        [name, hashlib.sha256(repr(value).encode()).hexdigest()[:16]]
        for name, value in _described(model)
    ]


def check_unchanged(exported: Sequence[Sequence[str]], model: keras.Model) -> None:
    """Layers need not keep their names, which Keras may have made up."""
    current = hashes(model)
    if gone := Counter(own for _, own in exported) - Counter(own for _, own in current):
        names = [name for name, own in exported if own in gone and [name, own] not in current]
        raise ValueError(
            f"The vocabulary, statistics or options of {names} have changed since the export. A "
            "change file holds only weights. Call tf_sparse.export again."
        )
