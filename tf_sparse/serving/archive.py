"""Gathers what a SavedModel must hold, and writes it.

Keras's archive would store every variable of the model, and so the live tables.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterable

import keras
import tensorflow as tf

from tf_sparse.compat.tf.saved_models import new_trackable, owners_of_captures
from tf_sparse.serving import draft, shipping, update
from tf_sparse.serving.endpoints import Endpoint, has_inner_nests
from tf_sparse.serving.sources import NOTHING_WRITTEN, Source, sources_of
from tf_sparse.serving.tables import ServedTables
from tf_sparse.tables import nans
from tf_sparse.tables.pieces import pieces
from tf_sparse.tables.shard import Shard
from tf_sparse.tables.span import Span

# How the names of ops begin that a server lacks, or that wait for other workers.
_UNSERVABLE = ("TfSparse", "Collective")


class Archive:
    """The functions and variables of one export."""

    def __init__(
        self, model: keras.Model, main: Endpoint, others: dict[str, Endpoint], tables: ServedTables
    ) -> None:
        """Traces each endpoint once, which shows `tables` the ones that are looked up."""
        self._model, self._tables, self._root = model, tables, new_trackable()
        traces = [e.function(tables).get_concrete_function() for e in (main, *others.values())]
        self._used = {id(variable): variable for trace in traces for variable in trace.variables}
        owners = {id(owner): owner for trace in traces for owner in owners_of_captures(trace)}
        self._resources = [o for o in owners.values() if not isinstance(o, tf.Variable)]

        serve = self._root.serve = main.function(tables)
        predict = main.by_name(serve)
        default = predict if has_inner_nests(traces[0].structured_outputs) else serve
        self._signatures = {"serve": default, "serving_default": default, "predict": predict}
        for name, endpoint in others.items():
            setattr(self._root, name, function := endpoint.function(tables))
            self._signatures[name] = endpoint.by_name(function)

    def add_update(self, export: int) -> None:
        """Adds the signatures `update` and `status`, for the export with this id."""
        holders = enumerate(shipping.holders_of(self._model).values())
        weights = {at: holder.value for at, holder in holders if not isinstance(holder, Span)}
        function, self._root._history = update.endpoint(export, self._tables.arrays, weights)
        self._signatures["update"] = function
        if "status" in self._signatures:
            warnings.warn(
                "Your endpoint 'status' takes the place of the export's own, which says what "
                "change file a server has reached. Rename the endpoint to have both.",
                stacklevel=3,
            )
        else:
            self._root.status, self._signatures["status"] = update.status(
                export, self._root._history
            )

    def check_variables(self) -> None:
        """Refuses a table's NaN, and a variable whose direct use would spoil the export."""
        tables = self._tables
        served = {id(variable) for array in tables.arrays for variable in array.variables}
        for source in self._sources():
            for shard in source.stack.shards:
                if id(shard.variable) not in self._used.keys() - served:
                    continue
                shard.check_exportable()
                if tables.updatable or tables.dtype_of(source) != shard.dtype:
                    raise ValueError(
                        f"The model reads the variable of '{source.name}' directly, so that table "
                        "can have no other `table_dtype` and cannot be updated. Call the layer "
                        "instead, with `reverse=True` for tied weights."
                    )
        known = {id(part) for weight in self._model.variables for part in _parts_of(weight.value)}
        for variable in self._used.values() if tables.updatable else []:
            if variable.trainable and id(variable) not in known:
                raise shipping.outside_the_model(variable.name.split(":")[0])
        saved = served | self._used.keys()  # as they are; copied rows were checked on the way
        for source in self._sources():
            if any(id(shard.variable) in saved for shard in source.stack.shards):
                for ids in pieces(*source.span.shape):
                    nans.refuse(source.name, source.span.read(ids), ids, NOTHING_WRITTEN)

    def _sources(self) -> Iterable[Source]:
        """Returns the model's tables, and any others that an endpoint uses."""
        of_model = {source.span: source for source in sources_of(self._model)}
        return (of_model | self._tables.sources).values()

    def refuse_nan_outside_tables(self) -> None:
        checked = {id(s.variable) for source in self._sources() for s in source.stack.shards}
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
        """Saves the model, which traces each endpoint again. Refuses ops that a server lacks."""
        variables = self._variables()
        resources = [*self._resources, *(r for a in self._tables.arrays for r in a.resources)]
        self._root._resources = list({id(resource): resource for resource in resources}.values())
        listed = {id(part) for variable, _ in variables for part in _parts_of(variable)}
        self._root._others = [v for key, v in self._used.items() if key not in listed]
        self._root.variables = [variable for variable, _ in variables]
        self._root.trainable_variables = [variable for variable, trains in variables if trains]
        self._root.non_trainable_variables = [v for v, trains in variables if not trains]
        tf.saved_model.save(self._root, directory, self._signatures, options)
        ops = {node.op for node in draft.nodes_in(directory)}
        if found := sorted(op for op in ops if op.startswith(_UNSERVABLE)):
            raise ValueError(
                f"The export would hold the ops {found}, which a server cannot run, so it was not "
                "written. They come from a concrete function that was traced before the export, or "
                "from a call of `tf_sparse.deduplicate`."
            )

    def _variables(self) -> list[tuple[tf.Variable, bool]]:
        """Returns the variables to list, in the model's order, each with whether it trains."""
        trainable, found = set(map(id, self._model.trainable_variables)), []
        served: dict[int, list[tf.Variable]] = defaultdict(list)  # by their stack's first shard
        for array in self._tables.arrays:
            stack = self._tables.sources[next(iter(array.starts))].stack
            served[id(stack.shards[0])] += array.variables
        for variable in self._model.variables:
            if not isinstance(variable, Shard):
                found.append((variable.value, id(variable) in trainable))
            found += [(v, v.trainable and variable.trainable) for v in served.pop(id(variable), [])]
        return found + [(v, v.trainable) for outside in served.values() for v in outside]


def _parts_of(variable: tf.Variable) -> list[tf.Variable]:
    """Returns a variable and those that a strategy wraps in it. A trace may refer to any."""
    copies = variable.values if isinstance(variable, tf.distribute.DistributedValues) else ()
    return [variable, *copies, *([variable.get()] if hasattr(variable, "get") else [])]
