"""Reads the patterns of variable names that a user has given to Keras's optimizers."""

import re
from collections.abc import Iterable, Iterator

import keras


def decay_exclusion(optimizer: keras.Optimizer) -> re.Pattern[str] | None:
    """Returns the `var_names` of `exclude_from_weight_decay`, as one pattern."""
    return getattr(optimizer, "_exclude_from_weight_decay_pattern", None)


def mapped_optimizers(wrappers: Iterable[keras.Optimizer]) -> Iterator[tuple[str, keras.Optimizer]]:
    """Yields each pattern and its optimizer, from the wrappers that have an `OptimizerMap`."""
    for wrapper in wrappers:
        mapping = getattr(wrapper, "_optimizer_map", None)
        if isinstance(mapping, keras.optimizers.OptimizerMap):
            yield from mapping.items()
