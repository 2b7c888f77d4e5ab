"""The tables of one export: which it looks up, the form of each, and the report of those."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_sparse import arguments
from tf_sparse.layers.table_set import TableSet
from tf_sparse.serving import lookup
from tf_sparse.serving.search import ServedSearcher
from tf_sparse.serving.sources import Source
from tf_sparse.step.inputs.features import FeatureInput
from tf_sparse.tables import encodings
from tf_sparse.tables.served import ServedArray
from tf_sparse.tables.span import Span

TableDtype: TypeAlias = arguments.DTypeLike | Mapping[str, arguments.DTypeLike]

_DTYPES = ("float32", "float16", "bfloat16", "int8", "int4")


class TableReport(NamedTuple):
    """One table as an export holds it. An `ExportReport` has these in its `tables`.

    Attributes:
        name: The layer's name, and for a collection's table "layer/table".
        dtype: How the export stores the rows.
        rows: How many rows it has.
        bytes: Its size in the export.
        largest_error: The most by which a served number differs from the model's.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 8, "ones", name="items")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> tf_sparse.export(model, "serving/1", table_dtype="float16").tables["items"]
        TableReport(name='items', dtype='float16', rows=100, bytes=1600, largest_error=0.0)
    """

    name: str
    dtype: str
    rows: int
    bytes: int
    largest_error: float


class ExportReport:
    """What `export` returns: the size and the error of each table. It prints a line for each.

    Attributes:
        tables: A `TableReport` for each table's name.

    Example:
        >>> import keras, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 8, name="items")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> print(tf_sparse.export(model, "serving/1"))
        table  dtype              rows            bytes  largest error
        items  float32             100            3,200              0
    """

    def __init__(self, tables: Sequence[TableReport]) -> None:
        self.tables: dict[str, TableReport] = {}
        for table in tables:
            name = table.name
            while name in self.tables:  # layers of nested models may have the same name
                name += "'"
            self.tables[name] = table

    def __repr__(self) -> str:
        lines = [("table", "dtype", "rows", "bytes", "largest error")]
        lines += [
            (name, dtype, f"{rows:,}", f"{size:,}", f"{error:.3g}")
            for name, (_, dtype, rows, size, error) in self.tables.items()
        ]
        width = max(len(line[0]) for line in lines)
        return "\n".join(
            f"{a:{width}}  {b:8}  {c:>13}  {d:>15}  {e:>13}" for a, b, c, d, e in lines
        )


class ServedTables:
    """Answers the lookups of an export's traces, and puts each table that they use in an array."""

    def __init__(self, table_dtype: TableDtype, updatable: bool) -> None:
        checked = partial(arguments.dtype_name, "table_dtype")
        by_name = table_dtype if isinstance(table_dtype, Mapping) else {}
        self._by_name = {name: checked(dtype, _DTYPES) for name, dtype in by_name.items()}
        self._default = None if isinstance(table_dtype, Mapping) else checked(table_dtype, _DTYPES)
        self.updatable = updatable
        self.arrays: list[ServedArray] = []
        self.sources: dict[Span, Source] = {}  # of the tables in those
        self._shared: dict[Hashable, ServedArray] = {}  # by what their tables have in common

    def look_up(
        self, layer: str, tables: TableSet, features: Sequence[tuple[str, FeatureInput]]
    ) -> list[tf.Tensor]:
        arrays = [self._array_of(Source(layer, tables, name)) for name, _ in features]
        return lookup.look_up(arrays, [feature for _, feature in features])

    def logits(self, layer: str, tables: TableSet, table: str, hidden: tf.Tensor) -> tf.Tensor:
        source = Source(layer, tables, table)
        return lookup.logits(self._array_of(source), source.span, hidden)

    def searcher(self, layer: str, tables: TableSet, table: str) -> ServedSearcher:
        source = Source(layer, tables, table)
        return ServedSearcher(self._array_of(source), source)

    def dtype_of(self, source: Source) -> str:
        """Returns the dtype to serve a table in. One that would be no smaller is left as it is."""
        given = (self._by_name[name] for name in _names_of(source) if name in self._by_name)
        wanted, live = next(given, self._default), source.span.storage.dtype
        width = source.span.shape[1]
        if wanted in (None, "float32"):
            return wanted or live.name
        is_smaller = encodings.named(wanted, width, False).row_bytes < width * live.size
        return wanted if is_smaller else live.name

    def _array_of(self, source: Source) -> ServedArray:
        """Returns the array that serves a table, and adds the table to it on its first use."""
        span, dtype = source.span, self.dtype_of(source)
        tracked = self.updatable and source.tables.options[source.table].track_changes
        array = span.served_array(encodings.named(dtype, span.shape[1], self.updatable), tracked)
        key = span.storage if array.may_be_shared else span, dtype, tracked
        if self._shared.setdefault(key, array) is array:
            self.arrays.append(array)
        self._shared[key].starts.setdefault(span, 0)
        self.sources.setdefault(span, source)
        return self._shared[key]

    def check_names(self, others: Iterable[Source]) -> None:
        """Raises unless each name in `table_dtype` belongs to a table in use or to `others`."""
        sources = [*self.sources.values(), *others]
        if unknown := self._by_name.keys() - {name for s in sources for name in _names_of(s)}:
            raise ValueError(
                f"`table_dtype` names {sorted(unknown, key=str)}, but the tables are "
                f"{sorted({source.name for source in sources})}."
            )

    def fill(self) -> list[TableReport]:
        """Copies the live rows into the chief's arrays. Every process must call this."""
        reports = []
        for array in self.arrays:
            array.lay_out(sorted(array.starts, key=lambda span: span.table_index))
            stack, encoding = self.sources[next(iter(array.starts))].stack, array.encoding
            tables = array.allocate(stack.topology.processes, stack.shards[0].trainable)
            for span, ids in tables.items():
                source, write = self.sources[span], partial(array.write, array.starts[span])
                error = source.read(ids, encoding, write) if array.is_copy else 0.0
                size = len(ids) * (encoding.row_bytes + array.index_bytes) + array.other_bytes
                reports.append(TableReport(source.name, encoding.name, len(ids), size, error))
        return reports


def _names_of(source: Source) -> list[str]:
    """Returns the names by which `table_dtype` may mean a table, the most particular first."""
    return [source.name, *([source.table] if source.span.section.name else []), source.layer]
