"""Reads what an export on disk holds, and checks its files, without loading the model."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_sparse.ops.host import HOST
from tf_sparse.saving import files
from tf_sparse.saving.foreign import ForeignError
from tf_sparse.serving import draft, update

gfile = tf.io.gfile

# The name of a stack's variable, which each variable of a served array has too.
_TABLE = re.compile(r"(.+)/embeddings\d*")
# Among the variables of every SavedModel that TensorFlow 2 writes.
_OBJECTS = "_CHECKPOINTABLE_OBJECT_GRAPH"


class StoredArray(NamedTuple):
    """One tensor in the export's files."""

    dtype: tf.DType
    shape: list[int]

    @property
    def bytes(self) -> int:
        """Its size, or 0 for strings, whose size only reading them would tell."""
        return 0 if self.dtype == tf.string else math.prod(self.shape) * self.dtype.size


class StoredExport:
    """An export's folder. A damaged or foreign one gets a ValueError that names the file.

    Attributes:
        signatures: Their names.
        export: The id that names its series of change files, or None unless it is updatable.
    """

    def __init__(self, directory: str) -> None:
        self._directory, self._prefix = directory, gfile.join(directory, "variables", "variables")
        graph_file = gfile.join(directory, draft.GRAPH_FILE)
        with files.naming_io_errors(graph_file):
            if not gfile.exists(graph_file):
                raise FileNotFoundError(f"The export's file {graph_file} is missing.")
            if not (graphs := draft.graphs_in(directory)):
                raise ValueError(f"{graph_file} is cut short, damaged or not a SavedModel's graph.")
            self._graph = graphs[0]
            self.signatures = sorted(s for s in self._graph.signature_def if s[:2] != "__")
            if "serve" not in self.signatures:
                raise ForeignError(
                    f"{directory} is a SavedModel that tf_sparse.export did not write: it has no "
                    "signature `serve`. TensorFlow's saved_model_cli describes it."
                )
            self.export = min(update.exports_in(directory) or self._compared_ids(), default=None)

    def _compared_ids(self) -> Iterator[int]:
        """Yields the id of an early export, which is a constant that `update` compares with."""
        functions = self._graph.graph_def.library.function
        for function in functions if "update" in self.signatures else []:
            nodes = {f"{node.name}:output:0": node for node in function.node_def}
            for node in nodes.values():
                if node.op == "Equal" and node.input[0] == "export":
                    yield from nodes[node.input[1]].attr["value"].tensor.int64_val

    def arrays(self) -> dict[str, StoredArray]:
        """Returns all that the files of variables hold, by name. It reads none of those."""
        if not gfile.exists(index := f"{self._prefix}.index"):
            raise FileNotFoundError(f"The export's file {index} is missing.")
        self._restore(_OBJECTS, tf.string)  # whose errors tell damage from a failure of the storage
        with files.naming_io_errors(index):
            reader = tf.compat.v1.train.NewCheckpointReader(self._prefix)
            dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
        return {key: StoredArray(dtypes[key], shapes[key]) for key in sorted(shapes)}

    def tables(self) -> dict[str, list[StoredArray]]:
        """Returns each layer's arrays of encoded rows, and those with which it finds a key's row.

        An export does not record the names of a collection's tables, which may share an array.
        """
        nodes, arrays = self._graph.object_graph_def.nodes, self.arrays()
        lists = [child.node_id for child in nodes[0].children if child.local_name == "variables"]
        tables: dict[str, list[StoredArray]] = {}
        for child in (child for listed in lists for child in nodes[listed].children):
            array = arrays.get(f"variables/{child.local_name}/.ATTRIBUTES/VARIABLE_VALUE")
            if array and (found := _TABLE.fullmatch(nodes[child.node_id].variable.name)):
                tables.setdefault(found[1], []).append(array)
        return tables

    def check_listing(self) -> None:
        """Raises if an asset is missing, or if the fingerprint is of other variables."""
        for asset in self._graph.asset_file_def:
            if not gfile.exists(path := gfile.join(self._directory, "assets", asset.filename)):
                raise FileNotFoundError(f"The export's file {path} is missing.")
        if not gfile.exists(path := gfile.join(self._directory, "fingerprint.pb")):
            return  # a server does not need it
        try:
            expected = tf.saved_model.experimental.read_fingerprint(self._directory).checkpoint_hash
        except (RuntimeError, ValueError):
            raise ValueError(f"The export's file {path} is damaged.") from None
        with tf.device(HOST):
            found = tf.fingerprint(tf.io.read_file(f"{self._prefix}.index")[None])
        if found.numpy().view(np.uint64).item() != expected:
            raise ValueError(
                f"The export's file {self._prefix}.index does not match {path}, so one of them is "
                "damaged or from another export."
            )

    def check_variables(self, on_progress: Callable[[int, int], object]) -> None:
        """Reads every variable, one at a time, and raises unless it has its checksum."""
        arrays = self.arrays()
        for done, (key, array) in enumerate(arrays.items(), 1):
            self._restore(key, array.dtype)
            on_progress(done, len(arrays))

    def _restore(self, key: str, dtype: tf.DType) -> None:
        prefix = self._prefix
        with files.naming_io_errors(prefix):
            try:
                files.restore(prefix, {key: dtype})
            except files.DAMAGE as error:
                raise ValueError(
                    f"The export's file {prefix}.data-*, or its index {prefix}.index, is missing, "
                    f"cut short, damaged or from another export: {error.message}"
                ) from None
