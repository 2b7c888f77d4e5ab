"""Writes a SavedModel for serving."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from tf_sparse.saving import shipments
from tf_sparse.saving.contents import check_built, transport_of
from tf_sparse.serving import endpoints as endpoint_rules
from tf_sparse.serving import shipping, update
from tf_sparse.serving.archive import Archive
from tf_sparse.serving.draft import check_directory, draft_of
from tf_sparse.serving.report import ExportReport
from tf_sparse.serving.tables import ServedTables, TableDtype, sources_of
from tf_sparse.storage.row_span import TableSpan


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
    must call this, and the chief writes. An export that fails leaves the folder as it was.

    Args:
        model: A built Keras model.
        directory: Where to write; any path that `tf.io.gfile` takes.
        input_signature: A `tf.TypeSpec`, or a nest of them, for each argument of the model. A
            subclassed model needs it to take integer ids: Keras would assume float32.
        table_dtype: `"float16"`, `"bfloat16"`, `"int8"` or `"int4"` makes the tables smaller, and
            `"float32"` widens those of half precision. A dict gives one for each name of a table
            or a layer. A table that is too narrow to gain stays as it is.
        endpoints: More functions to export, by name. Each is a `tf.function` with an
            `input_signature`.
        updatable: Whether to add the signature `update`, which applies the files that
            `export_changes` writes. Whoever can call it can change the model.

    Returns:
        A report of each table's size and largest error, which prints as a table. It is empty on
        any worker but the chief.
    """
    check_built(model)
    directory, transport = os.fspath(directory), transport_of(model)
    transport.finish_steps()
    processes = transport.processes
    history = update.new_history() if updatable else None
    with processes.together():
        if processes.is_chief:
            check_directory(directory)
        tables = ServedTables(table_dtype, history)
        main, others = (
            endpoint_rules.of_model(model, input_signature),
            endpoint_rules.of_user(endpoints),
        )
    archive = Archive(model, main, others, tables)  # which may build layers, with other workers
    with processes.together():
        tables.check_names(sources_of(model))
        if updatable:
            shipping.check_can_begin(model, tables.arrays)
    try:
        reports = [report for array in tables.arrays for report in array.fill()]
        record = shipping.begin(model, tables.arrays, processes) if updatable else None
        with processes.together():
            if processes.is_chief:
                archive.check_variables(updatable)
                if record and history is not None:
                    holders = enumerate(shipping.holders_of(model).values())
                    weights = {
                        at: own.value for at, own in holders if not isinstance(own, TableSpan)
                    }
                    function = update.endpoint(
                        record.shipment.export, history, tables.arrays, weights
                    )
                    archive.add_update(function, history)
                with draft_of(directory) as draft:
                    archive.write(draft, transport.save_options())
    finally:
        for array in tables.arrays:
            array.release()
    if record:
        shipments.keep(record)
    return ExportReport(reports if processes.is_chief else [])
