"""The tables of one export: which it looks up, and in what form it stores each."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.compat.keras.models import all_layers
from tf_sparse.layers.base import TableLayer, tables_of
from tf_sparse.layers.table_set import TableSet
from tf_sparse.serving import encodings, logits, lookup
from tf_sparse.serving.arrays import ServedArray
from tf_sparse.serving.keyed_arrays import ChangingKeyedArray, KeyedArray
from tf_sparse.serving.sources import Source
from tf_sparse.step.inputs.features import FeatureInput
from tf_sparse.tables.keyed.span import KeyedSpan

TableDtype: TypeAlias = arguments.DTypeLike | Mapping[str, arguments.DTypeLike]


def sources_of(model: keras.Model) -> list[Source]:
    layers = (layer for layer in all_layers(model) if isinstance(layer, TableLayer))
    return [
        Source(layer.name, tables, name)
        for layer in layers
        if (tables := tables_of(layer)).stacks
        for name in tables.options
    ]


class ServedTables:
    """It answers the lookups of an export's traces, and notes each table at its first."""

    def __init__(self, table_dtype: TableDtype, updatable: bool) -> None:
        by_name = table_dtype if isinstance(table_dtype, Mapping) else {}
        self._by_name = {name: _checked(dtype) for name, dtype in by_name.items()}
        self._default = None if isinstance(table_dtype, Mapping) else _checked(table_dtype)
        self._updatable = updatable
        self._arrays: dict[Hashable, ServedArray] = {}

    @property
    def arrays(self) -> list[ServedArray]:
        return list(self._arrays.values())

    @property
    def sources(self) -> list[Source]:
        return [source for array in self.arrays for source in array.sources]

    def look_up(
        self, layer: str, tables: TableSet, features: Sequence[tuple[str, FeatureInput]]
    ) -> list[tf.Tensor]:
        return lookup.look_up(
            [(self._array_of(Source(layer, tables, name)), name, own) for name, own in features]
        )

    def logits(self, layer: str, tables: TableSet, table: str, hidden: tf.Tensor) -> tf.Tensor:
        source = Source(layer, tables, table)
        array = self._array_of(source)
        first = array.starts[table]
        return logits.of_rows(array, range(first, first + source.span.shape[0]), hidden)

    def encoding_of(self, source: Source) -> str:
        given = (self._by_name[name] for name in _names_of(source) if name in self._by_name)
        span = source.span
        return encodings.chosen(next(given, self._default), span.storage.dtype, span.shape[1])

    def _array_of(self, source: Source) -> ServedArray:
        span, dtype = source.span, self.encoding_of(source)
        keyed = isinstance(span, KeyedSpan)
        tracked = self._updatable and source.tables.options[source.table].track_changes
        key = source.stack, source.table if keyed else None, dtype, tracked
        if key not in self._arrays:
            encoding = encodings.named(dtype, span.shape[1], self._updatable)
            if keyed and self._updatable:
                self._arrays[key] = ChangingKeyedArray(encoding)
            else:
                self._arrays[key] = (KeyedArray if keyed else ServedArray)(encoding, tracked)
        self._arrays[key].add(source)
        return self._arrays[key]

    def check_names(self, others: Iterable[Source]) -> None:
        """Raises unless each name in `table_dtype` belongs to a table in use or to `others`."""
        sources = [*self.sources, *others]
        if unknown := self._by_name.keys() - {name for own in sources for name in _names_of(own)}:
            raise ValueError(
                f"`table_dtype` names {sorted(unknown, key=str)}, but the tables are "
                f"{sorted({source.name for source in sources})}."
            )


def _names_of(source: Source) -> list[str]:
    """The most particular comes first."""
    return [source.name, *([source.table] if source.span.section.name else []), source.layer]


def _checked(dtype: arguments.DTypeLike) -> str | None:
    return arguments.dtype_name("table_dtype", dtype, encodings.TABLE_DTYPES)
