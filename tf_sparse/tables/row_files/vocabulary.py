"""Finds the ids of a fixed table that a file's words stand for."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import tensorflow as tf

from tf_sparse.arguments import is_integer
from tf_sparse.tables.keyed.strings import keys_of


def as_keys(words: np.ndarray) -> np.ndarray:
    """Returns int64 for integers, or for an object array of strings, as a dynamic table would."""
    is_text = words.dtype == object
    return keys_of(tf.constant(words, tf.string)).numpy() if is_text else words.astype(np.int64)


class Vocabulary:
    """The word or raw id of each id from 0 on. One may come twice, as "[UNK]" can."""

    def __init__(self, given: Any) -> None:
        is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Set)
        words = list(given.numpy() if tf.is_tensor(given) else given) if is_list else []
        self.has_strings = all(isinstance(word, str | bytes) for word in words)
        if not is_list or not (self.has_strings or all(map(is_integer, words))):
            raise TypeError(
                "`vocabulary` must list strings or integers in the order of their ids, as a lookup "
                f"layer's `get_vocabulary()` does. Received: {type(given).__name__}"
            )
        if self.has_strings:
            keys = as_keys(np.array(words, object))
        else:
            keys = as_keys(np.array([int(word) % 2**64 for word in words], np.uint64))
        self._ids = np.argsort(keys, kind="stable")
        self._keys = keys[self._ids]

    def __len__(self) -> int:
        return len(self._ids)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that have one of these keys, and where the key of each is among those.

        >>> Vocabulary([7, 9, 7]).find(np.array([5, 7, 9]))
        (array([0, 2, 1]), array([1, 1, 2]))
        """
        firsts = np.searchsorted(self._keys, keys)
        counts = np.searchsorted(self._keys, keys, "right") - firsts
        places = np.repeat(np.arange(len(keys)), counts)
        earlier_matches = np.arange(len(places)) - (np.cumsum(counts) - counts)[places]
        return self._ids[firsts[places] + earlier_matches], places
