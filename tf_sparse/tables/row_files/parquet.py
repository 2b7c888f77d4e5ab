"""Parquet, with the columns `id` and `vector`: one file, or a folder of parts as Spark writes."""

import importlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

import numpy as np
import tensorflow as tf

from tf_sparse.tables import disk
from tf_sparse.tables.pieces import piece_length
from tf_sparse.tables.row_files.base import ID_ELEMENTS, Part, Reading, Rows, row_place

_COLUMNS = ["id", "vector"]
# Without a buffer, or with one that is filled ahead, pyarrow reads a row group whole.
_STREAMING = {"buffer_size": 1 << 20, "pre_buffer": False}


def _arrow() -> Any:
    """Returns pyarrow, which is optional and slow to import."""
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError as error:
        raise ImportError(f"Parquet needs pyarrow: run `pip install pyarrow`. ({error})") from error
    return importlib.import_module("pyarrow")


def write(rows: Rows, stream: IO[bytes]) -> None:
    pa, width = _arrow(), rows.shape[1]
    kinds = pa.string() if rows.are_strings else pa.int64(), pa.list_(pa.float32(), width)
    schema = pa.schema(zip(_COLUMNS, kinds, strict=True))
    options = {"use_dictionary": False, "write_page_checksum": True}
    with pa.parquet.ParquetWriter(pa.PythonFile(stream, "w"), schema, **options) as writer:
        for ids, values in rows.pieces:
            if rows.are_strings:
                rows.check_utf8(ids)
            numbers = pa.array(values.astype(np.float32, copy=False).ravel())
            vectors = pa.FixedSizeListArray.from_arrays(numbers, width)
            writer.write_batch(pa.record_batch([pa.array(ids, kinds[0]), vectors], schema=schema))


def read_folder(reading: Reading) -> Iterator[Part]:
    if not (paths := list(_files_in(reading.path))):
        raise ValueError(f"{reading.path} is a folder with no Parquet file in it.")
    for path in paths:
        with disk.open_to_read(path) as stream:
            yield from read(stream, reading._replace(path=path))


def _files_in(folder: str) -> Iterator[str]:
    """Yields the parts, in the folders of partitions too. Markers and checksums are hidden."""
    for name in sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder)):
        is_folder = tf.io.gfile.isdir(path := os.path.join(folder, name))
        if is_folder and name.startswith("_"):
            raise ValueError(
                f"{folder} has the folder {name}, so its job has not finished, or a log says which "
                "of its parts count. Write the rows again, as plain Parquet."
            )
        if not name.startswith(("_", ".")):
            yield from _files_in(path) if is_folder else [path]


def read(stream: IO[bytes], reading: Reading) -> Iterator[Part]:
    pa, path, done = _arrow(), reading.path, 0
    try:
        file = pa.parquet.ParquetFile(stream, page_checksum_verification=True, **_STREAMING)
        if any((names := file.schema_arrow.names).count(name) != 1 for name in _COLUMNS):
            raise ValueError(
                f"{path} needs the columns `id` and `vector`, but has {names[:20]}. In pandas, "
                "make them with `pd.DataFrame({'id': ids, 'vector': list(rows)})`."
            )
        reading.check_count(file.metadata.num_rows)
        length = piece_length(reading.width + ID_ELEMENTS)
        for batch in file.iter_batches(length, columns=_COLUMNS, use_threads=False):
            place = partial(row_place, path, done)
            ids = _ids(batch["id"], path, place)
            yield Part(ids, _rows(batch["vector"], reading, place), place)
            done += len(batch)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        if getattr(error, "errno", None):  # which only the file system's own errors have
            raise
        raise ValueError(f"{path} is damaged, or is not a Parquet file: {error}") from None


def _refuse_nulls(column: Any, what: str, place: Callable[[int], str], width: int = 1) -> None:
    if column.null_count:
        first = int(column.is_null().to_numpy(zero_copy_only=False).argmax())
        raise ValueError(f"{place(first // width)} has a null {what}.")


def _ids(column: Any, path: str, place: Callable[[int], str]) -> np.ndarray:
    pa = _arrow()
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    _refuse_nulls(column, "as its `id`", place)
    if pa.types.is_integer(column.type):
        return column.to_numpy()
    if not str(column.type).removeprefix("large_").startswith(("string", "binary", "fixed_size_b")):
        raise ValueError(
            f"The column `id` of {path} must hold integers or strings, but holds {column.type}."
        )
    return column.cast(pa.large_binary()).to_numpy(zero_copy_only=False)


def _rows(column: Any, reading: Reading, place: Callable[[int], str]) -> np.ndarray:
    pa, kind = _arrow(), column.type
    _refuse_nulls(column, "as its `vector`", place)
    is_struct = pa.types.is_struct(kind)
    if is_struct and [field.name for field in kind] == ["type", "size", "indices", "values"]:
        is_dense = column.field("type").to_numpy(zero_copy_only=False) == 1
        for index in np.flatnonzero(~is_dense).tolist():
            raise ValueError(
                f"{place(index)} has one of Spark's sparse vectors. Convert the column `vector` "
                "with `pyspark.ml.functions.vector_to_array`."
            )
        return _rows(column.field("values"), reading, place)
    element = kind.value_type if hasattr(column, "value_lengths") else pa.null()
    if not (pa.types.is_floating(element) or pa.types.is_integer(element)):
        raise ValueError(
            f"The column `vector` of {reading.path} must hold lists of numbers, but holds {kind}."
        )
    lengths = column.value_lengths().to_numpy()
    for index in np.flatnonzero(lengths != reading.width).tolist():
        raise reading.wrong_width(f"{place(index)}, in its `vector`,", int(lengths[index]))
    numbers = column.flatten()
    _refuse_nulls(numbers, "in its `vector`, which is how pandas writes NaN", place, reading.width)
    return numbers.to_numpy().reshape(-1, reading.width)
