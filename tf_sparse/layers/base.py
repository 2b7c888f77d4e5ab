"""The base of our layers. It holds stacks, which are tables that share sharded variables."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_sparse.arguments import DTypeLike, real_array
from tf_sparse.cluster.wire import Wire
from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import hooks, step_functions
from tf_sparse.compat.tf.graphs import compiling_with_xla
from tf_sparse.layers import masks, served
from tf_sparse.layers import rows as rows_of
from tf_sparse.layers.retrieval import Retrieval
from tf_sparse.layers.stock import StockOptions
from tf_sparse.layers.table_set import Stacking, TableSet
from tf_sparse.ops import dense_xla
from tf_sparse.optimizers import own
from tf_sparse.step import gradient, lookup
from tf_sparse.step.inputs.features import AnyTensor, FeatureInput, is_drawn
from tf_sparse.step.inputs.queries import ScoredInput
from tf_sparse.step.penalty import Penalties
from tf_sparse.tables import keras_store, raw_variables
from tf_sparse.tables.initial_values import one_row
from tf_sparse.tables.owners import MayBeOwned
from tf_sparse.tables.saved import unknown_row_name
from tf_sparse.tables.storage import Use
from tf_sparse.tables.table import TableOptions

_IF_SHARED = (
    " If nested models share this layer, the file is whole, but Keras cannot rebuild the model "
    "from it. Build the model yourself, and call `load_weights`. If the file is of another "
    "library's layer, load it into that, and move the rows with `set_table`."
)
_UNSEEN = (
    "Keras compiles the lookups of '{}' with XLA, where they are slower and a bad id reads NaN, "
    "because that layer was not part of the model at `compile`. Create it in the model's "
    "`__init__`, or call `compile` once the model is built."
)
_NOT_PROJECTED = (
    "TensorBoard's `embeddings_freq` does not show '{}', and saves all its rows to no purpose. Use "
    "tf_sparse.callbacks.TableMonitor(log_dir, projector=10_000) instead."
)


class Given(NamedTuple):
    """What a call gives for one feature. `FeatureInput` describes the inputs."""

    name: str
    table: str
    options: TableOptions  # the table's, with the feature's combiner
    ids: AnyTensor
    weights: AnyTensor | None = None
    queries: AnyTensor | None = None
    column: tuple[tf.Tensor, int] | None = None


class TableLayer(StockOptions):
    """Owns tables and looks features up. A subclass defines `_stacking`, `_entries` and `call`."""

    def __init__(
        self, tables: Mapping[str, TableOptions], wire_dtype: DTypeLike, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.wire_dtype = Wire.of(wire_dtype).dtype
        self._tables = TableSet(tables, self.variable_dtype, Wire(self.wire_dtype))
        self._penalties = Penalties()
        self.supports_masking = any(table.makes_mask for table in tables.values())

    def _stacking(self) -> Stacking:
        """Returns which tables share a stack, and how each is spread over the shards."""
        raise NotImplementedError

    def _entries(self) -> list[keras_store.Entries]:
        """Returns how a Keras file holds the tables."""
        raise NotImplementedError

    def build(self, input_shape: Any = None) -> None:
        if self._tables.stacks:
            return
        self._tables.default_dtype = self.variable_dtype
        owners = own.for_tables(self._tables.options, self._tables.transport.topology)
        self._tables.create(self.name, self._stacking())
        for index, stack in enumerate(self._tables.stacks):
            for position, shard in enumerate(stack.shards):
                # `tf.train.Checkpoint` finds the shards by these names.
                setattr(self, f"_shard{index or ''}_{position}", shard)
                shard.trainable = self.trainable and shard.trainable
        for name, table in sorted(self._tables.options.items()):
            if table.learns_unknown:
                self._tables.unknown_rows[name] = self._add_unknown_row(name, table)
        self._tables.owners = owners
        for owner in owners:
            owner.take(self._tables.weights_of(owner.tables))
            # Every kind of file finds the optimizer by this name.
            setattr(self, f"_optimizer_of_{quote(owner.tables[0], safe='')}", owner.optimizer)
        for stack in self._tables.stacks:
            for shard in stack.shards:
                raw_variables.register(shard)

    def _add_unknown_row(self, name: str, table: TableOptions) -> keras.Variable:
        """Adds the row that ids without one share. As an ordinary weight, it is in every file."""
        tables, width = self._tables, table.output_dim
        with tf.init_scope():
            start = one_row(table.embeddings_initializer, table.size, width, tables.processes)
        options = {
            "shape": (1, width),
            "initializer": lambda shape, dtype: tf.constant(start, dtype),
            "dtype": "float32",
            "trainable": table.trainable,
            "autocast": False,
            "name": unknown_row_name(name),
        }
        with tables.transport.topology.scope():
            if table.optimizer is None:
                row = self.add_weight(**options)
            else:
                setattr(
                    self, f"_unknown_row_of_{quote(name, safe='')}", row := MayBeOwned(**options)
                )
                row.trainable = self.trainable and table.trainable
        row.constraint = table.embeddings_constraint
        row.learning_rate_scale = table.learning_rate_scale
        return row

    def _built_tables(self) -> TableSet:
        if not self._tables.stacks:
            with keras.name_scope(self.name, caller=self):
                self.build(None)
        return self._tables

    def _retrieval(self, table: str) -> Retrieval:
        return Retrieval(self.name, self._built_tables(), table)

    def _require_whole_array(self, table: str) -> TableOptions:
        """Returns the table's options, and raises if it cannot be read or written as one array."""
        options = self._tables.options[table]
        if refusal := options.storage_class.refusal(Use.WHOLE_TABLE, table):
            raise ValueError(refusal)
        return options

    def _get_table(self, table: str) -> np.ndarray:
        self._require_whole_array(table)
        return rows_of.get_table(self._built_tables(), table)

    def _set_table(self, table: str, array: ArrayLike, subject: str) -> None:
        """Overwrites a table, or builds the layer with it. `subject` names it in errors."""
        options = self._require_whole_array(table)
        values = real_array(subject, array, (options.size, options.output_dim))
        if self._tables.stacks:
            rows_of.set_table(self._tables, table, values)
        else:
            options.weights = values
            self._built_tables()

    @property
    def variables(self) -> list[keras.Variable]:
        """The shards in the order of the stacks, whichever are frozen, and then a subclass's."""
        shards = [shard for stack in self._tables.stacks for shard in stack.shards]
        return list({id(v): v for v in [*shards, *self.weights]}.values())

    def save_own_variables(self, store: keras_store.Store) -> None:
        self._warn_if_projected()
        if self._tables.stacks:
            keras_store.save(self._entries(), store)

    def load_own_variables(self, store: keras_store.Store) -> None:
        if not len(store.keys()) and not self.built:
            return
        entries = self._entries()
        tables = [group for group in entries if group.spans]
        if entries != tables and keras_store.are_in(tables, store):
            warnings.warn(f"Of layer '{self.name}', the file has only the tables.", stacklevel=2)
            entries = tables
        if not keras_store.are_in(entries, store):
            for group in tables:
                group.check_names(store.keys())
            raise ValueError(
                f"Layer '{self.name}' has {sorted(keras_store.names_of(entries))}, but the file "
                f"has {sorted(store.keys())} for it." + ("" if len(store.keys()) else _IF_SHARED)
            )
        keras_store.load(entries, store)

    def get_config(self) -> dict[str, Any]:
        self._warn_if_projected()
        return {**super().get_config(), "wire_dtype": self.wire_dtype}

    def _warn_if_projected(self) -> None:
        """Keras's callback comes here to draw the model's graph, and to save its weights."""
        if call_stack.projecting_for_tensorboard():
            warnings.warn(_NOT_PROJECTED.format(self.name), stacklevel=1)

    @property
    def supports_masking(self) -> bool:
        """Whether an output can have a mask. Logits and scores keep that of their vectors."""
        return bool(masks.kept() or super().supports_masking)

    @supports_masking.setter
    def supports_masking(self, value: bool) -> None:
        keras.Layer.supports_masking.fset(self, value)

    @property
    def supports_jit(self) -> bool:
        """Whether a model may use XLA. One that asks then compiles only its dense work.

        XLA cannot raise on a bad id, and would replace our kernels with slower stock ops.
        """
        if call_stack.making_predict_function():  # too late for the patch to take effect
            return False
        if (model := call_stack.model_asking_about_xla()) is not None:
            step_functions.replace_jit_compile(model, dense_xla.marking, dense_xla.unbroken)
        return self._supports_jit

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._supports_jit = value

    def _shape_if_known(self, input_shape: Sequence[int | None] | None) -> Sequence[int | None]:
        """Returns the shape. For a layer that was built without one, `summary` then shows "?"."""
        if input_shape is None:
            raise NotImplementedError(f"Layer '{self.name}' was built without the ids' shape.")
        return input_shape

    def _look_up(
        self,
        given: Sequence[Given],
        training: bool | tf.Tensor | None = None,
        dtype: str | None = None,
    ) -> dict[str, AnyTensor]:
        """Returns each feature's output by its name, in the layer's dtype unless one is given."""
        features = list(map(self._standardized, given))
        sums = self._read([one.table for one in given], features, training)
        outputs = {f.name: f.output(sums[f.name], dtype or self.compute_dtype) for f in features}
        dense_xla.note_varying(
            *(outputs[g.name] for g in given if hasattr(g.ids, dense_xla.VARIES))
        )
        return outputs

    def _standardized(self, given: Given) -> FeatureInput:
        name, table, options, ids, weights, queries, column = given
        stack, span = self._built_tables().find(table)
        kind = FeatureInput if queries is None else ScoredInput
        inputs = ids, weights, queries, column, self._tables.unknown_rows.get(table), is_drawn(ids)
        return kind(name, options, stack, span, *inputs).standardized()

    def _read(
        self,
        table_names: Sequence[str],
        features: Sequence[FeatureInput],
        training: bool | tf.Tensor | None,
    ) -> dict[str, tf.Tensor]:
        """Returns the first result of `lookup.look_up`, and adds the regularizers' losses."""
        if export := served.current():
            pairs = list(zip(table_names, features, strict=True))
            found = export.look_up(self.name, self._tables, pairs)
            return {feature.name: rows for feature, rows in zip(features, found, strict=True)}
        sums, unpooled = lookup.look_up(self._tables.transport, features, training)
        if _keras_compiles_the_whole_step():
            warnings.warn(_UNSEEN.format(self.name), stacklevel=1)
        for read, rows in unpooled if self.trainable else []:
            if read.stack.regularizer is not None and read.stack.storage.tables[0].trainable:
                self._add_losses(self._penalties.add(read, rows))
        return sums

    def _add_losses(self, losses: Sequence[tf.Tensor]) -> None:
        for loss in losses:
            self.add_loss(loss)

    def _begin_forward_pass(self) -> None:
        """Forgets the last pass, when Keras begins a call of the outermost model."""
        self._penalties.begin_forward_pass()
        for stack in self._tables.stacks:
            gradient.forget_earlier_gradient(stack)

    def _join_forward_pass(self) -> None:
        """Prepares for a lookup outside `call`, which is a pass by itself unless one is open."""
        if not self._penalties.is_open():
            hooks.begin_forward_pass(self)
            self._penalties.close()

    def _complete_losses(self) -> None:
        """Adds the penalties of lookups in loops and branches, when Keras reads `losses`."""
        if self._tables.stacks:
            self._add_losses(self._penalties.settle(self._tables.transport))


def _keras_compiles_the_whole_step() -> bool:
    if not (compiling_with_xla() and call_stack.in_keras_loop()):
        return False
    outermost = [*call_stack.calling_models()][-1:]
    return any(model.jit_compile and not step_functions.is_replaced(model) for model in outermost)


def tables_of(layer: TableLayer) -> TableSet:
    """Returns a layer's tables. As a function, it stays out of the layer's public API."""
    return layer._tables
