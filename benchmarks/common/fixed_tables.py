"""Tables of known sizes for the DLRM of examples/click_model.py."""

from collections.abc import Mapping

import tf_sparse


def tables_of(
    rows: Mapping[str, int], width: int, output: str, wire_dtype: str | None = None
) -> tf_sparse.DistEmbeddingCollection:
    tables = {name: tf_sparse.Table(count, width, combiner="sum") for name, count in rows.items()}
    return tf_sparse.DistEmbeddingCollection(
        tables, output=output, wire_dtype=wire_dtype, name="tables"
    )
