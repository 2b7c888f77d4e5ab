"""Gathers what a SavedModel must hold, and writes it.

Keras's own archive would store every variable of the model, and so the live tables.
"""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_sparse.compat.tf.saved_models import new_trackable, owners_of_captures
from tf_sparse.saving import nans
from tf_sparse.serving import draft, shipping
from tf_sparse.serving.endpoints import Endpoint
from tf_sparse.serving.sources import NOTHING_WRITTEN
from tf_sparse.serving.tables import ServedTables, sources_of
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.shard import Shard

# How the names of ops begin that a server lacks, or that wait for other workers.
_UNSERVABLE = ("TfSparse", "Collective")


class Archive:
    def __init__(
        self,
        model: keras.Model,
        main: Endpoint,
        others: Mapping[str, Endpoint],
        tables: ServedTables,
    ) -> None:
        """Traces each endpoint once, which shows `tables` the ones that are looked up."""
        self._model, self._tables, self._root = model, tables, new_trackable()
        traces = [own.function(tables).get_concrete_function() for own in (main, *others.values())]
        self._used = {id(own): own for trace in traces for own in trace.variables}
        owners = {id(own): own for trace in traces for own in owners_of_captures(trace)}
        self._root._resources = [own for own in owners.values() if not isinstance(own, tf.Variable)]

        serve = self._root.serve = main.function(tables)
        self._signatures = {
            "serve": serve,
            "serving_default": serve,
            "predict": main.by_name(serve),
        }
        for name, endpoint in others.items():
            setattr(self._root, name, function := endpoint.function(tables))
            self._signatures[name] = endpoint.by_name(function)

    def add_update(self, function: Any, history: tf.Variable) -> None:
        self._signatures["update"], self._root._history = function, history

    def check_variables(self, updatable: bool) -> None:
        """Refuses a variable that the endpoints read directly, if that would spoil the export."""
        served = {id(own) for array in self._tables.arrays for own in array.variables}
        for source in [*sources_of(self._model), *self._tables.sources]:
            for shard in source.stack.shards:
                if id(shard.variable) not in self._used.keys() - served:
                    continue
                shard.check_exportable()
                if updatable or self._tables.encoding_of(source) != shard.dtype:
                    raise ValueError(
                        f"The model reads the variable of '{source.name}' directly, so that table "
                        "can have no other `table_dtype` and cannot be updated. Call the layer "
                        "instead, with `reverse=True` for tied weights."
                    )
        known = {id(part) for own in self._model.variables for part in _parts_of(own.value)}
        for variable in self._used.values() if updatable else []:
            if variable.trainable and id(variable) not in known:
                raise shipping.outside_the_model(variable.name.split(":")[0])

    def refuse_nans(self) -> None:
        """Checks the variables that are saved as they are. Copied rows were checked on the way."""
        served = {id(variable) for array in self._tables.arrays for variable in array.variables}
        saved, checked = served | self._used.keys(), set()
        sources = [*self._tables.sources, *sources_of(self._model)]
        for source in {(s.stack, s.table): s for s in sources}.values():
            shards = {id(shard.variable) for shard in source.stack.shards}
            checked |= shards
            for ids in pieces(*source.span.shape) if shards & saved else []:
                nans.refuse(source.name, source.span.read(ids), ids, NOTHING_WRITTEN)
        named = [(v.path, v.value) for v in self._model.variables if not isinstance(v, Shard)]
        named += [(v.name.split(":")[0], v) for v in self._used.values()]
        for name, variable in named:
            if id(variable) not in checked:
                checked |= set(map(id, _parts_of(variable)))
                # Reading all of a strategy's copies could need the other workers.
                is_copied = isinstance(variable, tf.distribute.DistributedValues)
                value = (variable.values[0] if is_copied else variable).read_value()
                nans.refuse(name, value, None, NOTHING_WRITTEN)

    def write(self, directory: str, options: tf.saved_model.SaveOptions) -> None:
        variables = self._variables()
        listed = {id(part) for variable, _ in variables for part in _parts_of(variable)}
        self._root._others = [own for key, own in self._used.items() if key not in listed]
        self._root.variables = [variable for variable, _ in variables]
        self._root.trainable_variables = [variable for variable, trains in variables if trains]
        self._root.non_trainable_variables = [own for own, trains in variables if not trains]
        tf.saved_model.save(self._root, directory, self._signatures, options)
        _check_ops(directory)

    def _variables(self) -> list[tuple[tf.Variable, bool]]:
        """Returns each with whether it is trainable, in the model's order."""
        arrays, trainable = self._tables.arrays, set(map(id, self._model.trainable_variables))
        found = []
        for variable in self._model.variables:
            if not isinstance(variable, Shard):
                found.append((variable.value, id(variable) in trainable))
                continue
            own = [array for array in arrays if array.sources[0].stack.shards[0] is variable]
            arrays = [array for array in arrays if array not in own]
            found += [(v, v.trainable and variable.trainable) for a in own for v in a.variables]
        return found + [(v, v.trainable) for array in arrays for v in array.variables]


def _parts_of(variable: tf.Variable) -> list[tf.Variable]:
    """A function may refer to a strategy's variable, or to what that wraps."""
    copies = variable.values if isinstance(variable, tf.distribute.DistributedValues) else ()
    return [variable, *copies, *([variable.get()] if hasattr(variable, "get") else [])]


def _check_ops(directory: str) -> None:
    (meta_graph,) = draft.graphs_in(directory)
    graph = meta_graph.graph_def
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    if found := sorted({node.op for node in nodes if node.op.startswith(_UNSERVABLE)}):
        raise ValueError(
            f"The export would hold the ops {found}, which a server cannot run, so it was not "
            "written. They come from a concrete function that was traced before the export, or "
            "from a call of `tf_sparse.deduplicate`."
        )
