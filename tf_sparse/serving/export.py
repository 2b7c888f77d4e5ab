"""Writes a SavedModel for serving."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tf_sparse.saving import shipments
from tf_sparse.saving.contents import check_built, storages_of, transport_of
from tf_sparse.serving import draft, shipping, update
from tf_sparse.serving.archive import Archive
from tf_sparse.serving.endpoints import model_endpoint, user_endpoints
from tf_sparse.serving.sources import NOTHING_WRITTEN, begin_reading, sources_of
from tf_sparse.serving.tables import ExportReport, ServedTables, TableDtype


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    input_signature: Sequence[Any] | None = None,
    table_dtype: TableDtype = None,
    endpoints: Mapping[str, Any] | None = None,
    updatable: bool = False,
) -> ExportReport:
    """Writes a SavedModel that holds only stock TensorFlow ops, and no optimizer state.

    Its `serve` takes what the model takes, and treats bad ids as the model does. The signature
    `predict` is the same with a plain tensor for each feature's name. Across workers, every worker
    must call this, and the chief writes. An export that fails or is interrupted leaves the folder
    with its old model or the new one. A weight that holds NaN is refused.
    :doc:`/docs/serving` shows how to serve it.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes and that has no `[` and no
            backslash.
        input_signature: A `tf.TypeSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
        table_dtype: `"float16"`, `"bfloat16"`, `"int8"` or `"int4"` makes the tables smaller, and
            `"float32"` widens those of half precision. A dict gives one for each name of a table
            or a layer. A table that is too narrow to gain stays as it is.
        endpoints: More functions to export, by name. Each is a `tf.function` with an
            `input_signature`.
        updatable: Whether to add the signature `update`, which applies the files that
            `export_changes` writes, and `status`, which says how far a server has come. Whoever
            can call `update` can change the model.

    Returns:
        An `ExportReport` of each table's size and largest error, which prints as a table. It is
        empty on any worker but the chief.

    Raises:
        TypeError: `model` is not a Keras model, or `endpoints` is not a dict of such functions.
        ValueError: The model is not built, a weight holds NaN, or an argument is not valid.
        NotADirectoryError: `directory` is a file.
        FileExistsError: The export would overwrite a file that is not part of a SavedModel.
        RuntimeError: Another thread trained the model meanwhile, in steps that do not wait.

    Example:
        >>> import keras, tensorflow as tf, tf_sparse
        >>> items = tf_sparse.DistEmbedding(100, 2, "ones")
        >>> model = keras.Sequential([keras.Input((), dtype="int64"), items])
        >>> report = tf_sparse.export(model, "serving/1")
        >>> server = tf.saved_model.load("serving/1")
        >>> server.serve(tf.constant([7], tf.int64)).numpy().tolist()
        [[1.0, 1.0]]
    """
    check_built(model)
    transport = transport_of(model)
    processes = transport.topology.processes
    with transport.between_steps(storages_of(model)):
        with processes.together():
            directory = draft.checked_directory(directory, processes.is_chief)
            tables = ServedTables(table_dtype, updatable)
            main, others = model_endpoint(model, input_signature), user_endpoints(endpoints)
        archive = Archive(model, main, others, tables)  # which may build layers, with other workers
    # An endpoint may also use tables that are not in the model. Waiting for those within the
    # first turn could deadlock with another export.
    storages = [*storages_of(model), *(span.storage for span in tables.sources)]
    with transport.between_steps(storages):
        with processes.together():
            watch = begin_reading(model, storages, "exported")
            tables.check_names(sources_of(model))
            if updatable:
                shipping.check_can_begin(model, tables)
            if processes.is_chief:
                archive.refuse_nan_outside_tables()

        def write(folder: str) -> None:
            archive.write(folder, transport.topology.save_options())
            watch.check("exported", NOTHING_WRITTEN)

        def keep_record() -> None:
            if record:
                shipments.keep(record)

        try:
            reports = tables.fill()
            record = shipping.begin(model, tables, processes) if updatable else None
            with processes.together():
                if processes.is_chief:
                    archive.check_variables()
                    if record:
                        record = shipments.ending(record, update.exports_in(directory))
                        archive.add_update(record.shipment.export)
                    draft.publish(directory, write, on_arrival=keep_record)
            if not processes.is_chief:
                keep_record()
        finally:
            for array in tables.arrays:
                array.release()
    return ExportReport(reports if processes.is_chief else [])
