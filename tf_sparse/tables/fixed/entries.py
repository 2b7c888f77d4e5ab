"""Tables of a fixed size in Keras's files: their rows in order of id, concatenated."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tf_sparse.tables.keras_store import Entries, Visit


class RowEntries(Entries):
    """The file's array for one table of a stack, or for all. Each `FixedSpan` is one table."""

    spans: Sequence[Any]

    def __init__(self, name: str, spans: Sequence[Any]) -> None:
        super().__init__([name], spans)
        self._shape = (sum(span.shape[0] for span in spans), *spans[0].shape[1:])

    def read(self) -> list[np.ndarray]:
        result = np.empty(self._shape, self.spans[0].storage.dtype.as_numpy_dtype)
        for span in self.spans:
            span.read_into(result[span.first - self.spans[0].first :], range(span.shape[0]))
        return [result]

    def checked(self, arrays: Sequence[Any], visit: Visit) -> Callable[[], None]:
        """Raises unless the file's array fits the shape and dtype. Returns what then writes it."""
        (source,) = arrays
        self.check_shape(source.shape)
        self.spans[0].check_range(source, of_stack=len(self.spans) > 1)
        return lambda: self.write(source)

    def check_shape(self, shape: Sequence[int]) -> None:
        if tuple(shape) != self._shape:
            path = (self.spans[0] if len(self.spans) == 1 else self.spans[0].storage).path
            raise ValueError(
                f"'{path}' has shape {self._shape}, but the array to load into it has shape "
                f"{tuple(shape)}."
            )

    def write(self, source: Any) -> None:
        """Overwrites all the tables from an array or a tensor of the right shape."""
        for span in self.spans:
            span.write(source, span.first - self.spans[0].first)
