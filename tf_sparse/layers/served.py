"""Lets an export answer the lookups that it traces, and leave the layers as they are."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Protocol

import tensorflow as tf

from tf_sparse.layers.table_set import TableSet
from tf_sparse.ops.checks import Check
from tf_sparse.ops.search import Best, Search
from tf_sparse.step.inputs.features import FeatureInput


class Searcher(Protocol):
    """The methods of tables/searcher.py that an export has."""

    def nearest(self, queries: Search, k: tf.Tensor, conditions: Sequence[Check]) -> Best: ...
    def contains(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor: ...
    def list_ids(self) -> tf.Tensor: ...
    def strings(self, ids: tf.Tensor, conditions: Sequence[Check]) -> tf.Tensor: ...

    def strings_of_hits(self, ids: tf.Tensor) -> tf.Tensor: ...


class Server(Protocol):
    """What answers lookups in place of the live tables."""

    def look_up(
        self, layer: str, tables: TableSet, features: Sequence[tuple[str, FeatureInput]]
    ) -> list[tf.Tensor]:
        """Takes each feature with its table's name, and returns a row for each of its bags."""

    def logits(self, layer: str, tables: TableSet, table: str, hidden: tf.Tensor) -> tf.Tensor:
        """Multiplies dense `hidden` by a table's transpose, in the dtype of `hidden`."""

    def searcher(self, layer: str, tables: TableSet, table: str) -> Searcher:
        """Returns what searches a table as the export holds it."""


_server: contextvars.ContextVar[Server | None] = contextvars.ContextVar("server", default=None)


def current() -> Server | None:
    """Returns the export that is tracing, if any. An eager lookup needs the live table."""
    return None if tf.executing_eagerly() else _server.get()


@contextlib.contextmanager
def by(server: Server) -> Iterator[None]:
    """Sends the lookups that are traced in the block to this server."""
    token = _server.set(server)
    try:
        yield
    finally:
        _server.reset(token)
