"""A progress bar for the pieces of a checkpoint."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import keras

T = TypeVar("T")

# Fewer pieces than this take seconds, and get no bar.
_FEWEST_PIECES = 32


def with_progress(work: Sequence[T], title: str, verbose: bool) -> Iterator[T]:
    shown = verbose and len(work) >= _FEWEST_PIECES
    bar = keras.utils.Progbar(len(work), verbose=int(shown), unit_name=title)
    for done, item in enumerate(work, 1):
        yield item
        bar.update(done)
