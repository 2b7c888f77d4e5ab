"""Many tables in one layer: its features, its call and its config."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, Self

import keras
import tensorflow as tf

from tf_sparse.arguments import DTypeLike, one_of
from tf_sparse.layers import joined, masks
from tf_sparse.layers.base import Given
from tf_sparse.layers.feature import Feature, as_config, options_for
from tf_sparse.layers.from_keras_rs import convert, ignores_weights
from tf_sparse.layers.named_tables import NamedTablesLayer
from tf_sparse.layers.nest import Nest
from tf_sparse.ops.checks import FeatureName
from tf_sparse.step.inputs import features as forms
from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.step.inputs.queries import output_spec
from tf_sparse.tables.table import TableOptions


@keras.saving.register_keras_serializable("tf_sparse")
class DistEmbeddingCollection(NamedTablesLayer):
    """Looks up many features in many tables, with the same few ops however many there are.

    Each feature gets what a `DistEmbedding` with its table's options would give it. Tables of one
    width and dtype are stacked into one variable on each device, and under a strategy a planner
    decides which rows go where. :doc:`/docs/many-tables` has more.

    Args:
        tables: A dict from names to tables, each a `Table` or a `DynamicTable`.
        features: A dict from the name of each feature to that of its table, or to a `Feature`. By
            default each table has one feature of the same name.
        output: `"dict"` gives a tensor for each feature, `"concat"` one of [batch, sum of widths],
            and `"stack"` one of [batch, features, width]. Those two are in the order of
            `features`, and need each feature to give one row for each example.
        wire_dtype: As in `DistEmbedding`, for all the tables.
        **kwargs: The arguments of `keras.Layer`.

    Raises:
        ValueError: An argument is not valid, a feature names no table, or `"stack"` is asked of
            features of different widths.

    Example:
        >>> import tensorflow as tf
        >>> from tf_sparse import DistEmbeddingCollection, Table
        >>> collection = DistEmbeddingCollection(
        ...     tables={"users": Table(1000, 8), "items": Table(5000, 8, combiner="mean")},
        ...     features={"user": "users", "item": "items", "history": "items"},
        ... )
        >>> history = tf.ragged.constant([[7, 4999, 7], []])
        >>> found = collection({"user": [3, 5], "item": [7, 9], "history": history})
        >>> {name: tuple(rows.shape) for name, rows in found.items()}
        {'user': (2, 8), 'item': (2, 8), 'history': (2, 8)}
    """

    _features: dict[str, Feature]
    _nest: Nest | None = None  # only `from_keras_rs` gives one

    def __init__(
        self,
        tables: Mapping[str, TableOptions],
        features: Mapping[str, str | Feature] | None = None,
        *,
        output: str = "dict",
        wire_dtype: DTypeLike = None,
        **kwargs: Any,
    ) -> None:
        _check_dict("tables", tables, TableOptions, "tf_sparse.Table or DynamicTable")
        features = {name: name for name in tables} if features is None else features
        _check_dict("features", features, str | Feature, "the name of a table, or a Feature")
        known = {name: Feature(f) if isinstance(f, str) else f for name, f in features.items()}
        for name, feature in known.items():
            if feature.table not in tables:
                raise ValueError(
                    f"Feature '{name}' is given the table '{feature.table}', but the tables are "
                    f"{list(tables)}."
                )
        super().__init__(tables, wire_dtype, **kwargs)
        object.__setattr__(self, "_features", known)  # untracked, as it holds no weight
        self._output = one_of("output", output, joined.OUTPUTS)  # Keras has a property `output`
        self._is_ordered = output != "dict"  # or once a call has had a matrix
        joined.check_widths(output, self._tables_by_feature())
        has_masks = any(self._table_of(name).makes_mask for name in known)
        self.supports_masking = has_masks and output != "concat"

    @classmethod
    def from_keras_rs(
        cls,
        feature_configs: Any,
        *,
        table_optimizers: bool | None = None,
        out_of_range: str = "error",
        **kwargs: Any,
    ) -> Self:
        """Makes a collection that takes the place of `keras_rs.layers.DistributedEmbedding`.

        It is called with ids, and perhaps weights, in the nest of `feature_configs`, and returns
        the rows in that nest. Each table has the name of its `TableConfig`. Messages name a
        feature by its path in the nest, such as `"user.history"`.

        Args:
            feature_configs: A `keras_rs.layers.FeatureConfig`, or dicts, lists and tuples of them.
            table_optimizers: With True each table is trained by the `optimizer` of its
                `TableConfig`, as on a TPU's SparseCore. With False the model's optimizer trains
                them, as keras-rs does everywhere else. By default it trains only the tables
                whose `optimizer` is `"adam"`, which is what a `TableConfig` has if given none.
            out_of_range: As in `DistEmbedding`, for every table. `"zeros"` suits padding of -1.
            **kwargs: `wire_dtype`, and the arguments of `keras.Layer`.

        Returns:
            A collection with fresh rows. `set_table` gives it trained ones.

        Raises:
            TypeError: The nest holds something that is not a `FeatureConfig`.
            ValueError: A config cannot be honoured, such as `placement="sparsecore"`, an
                optimizer that has no sparse form, or an `output_shape` that pooling does not give.

        Example:
            >>> from keras_rs.layers import FeatureConfig, TableConfig
            >>> from tf_sparse import DistEmbeddingCollection
            >>> items = TableConfig("items", vocabulary_size=100, embedding_dim=8)
            >>> item = FeatureConfig("item", items, (None,), (None, 8))
            >>> history = FeatureConfig("history", items, (None, 3), (None, 8))
            >>> collection = DistEmbeddingCollection.from_keras_rs([item, history])
            >>> [tuple(rows.shape) for rows in collection([[7], [[1, 2, 3]]])]
            [(1, 8), (1, 8)]
        """
        if "output" in kwargs:
            raise ValueError("`from_keras_rs` takes no `output`, as the rows come in the nest.")
        tables, features, nest = convert(feature_configs, table_optimizers, out_of_range)
        layer = cls(tables, features, **kwargs)
        layer._nest = nest
        return layer

    def _unpacked(self, given: Any, argument: str = "features") -> Any:
        """Returns a call's argument by the features' names, if the layer takes it in a nest."""
        if self._nest is None:
            return given
        subject = f"Layer '{self.name}' needs `{argument}`"
        return dict(self._nest.unpack(given, subject, whole=argument == "features"))

    def _packed(self, by_name: Any) -> Any:
        return by_name if self._nest is None else self._nest.pack(by_name)

    def _table_of(self, feature: str) -> TableOptions:
        """Returns the options of a feature's table, with the feature's combiner."""
        known = self._features[feature]
        return options_for(known, self._tables.options[known.table])

    def _tables_by_feature(self) -> dict[str, TableOptions]:
        return {name: self._table_of(name) for name in self._features}

    def _given(self, features: Mapping[str, Any]) -> list[str]:
        return [name for name in self._features if features.get(name) is not None]

    def _by_name(self, features: Any) -> Mapping[str, AnyTensor]:
        """Returns a call's features as a dict, even if they came as a matrix."""
        is_dict = isinstance(features, Mapping)
        return features if is_dict else joined.columns_of(features, list(self._features))

    def _check_names(self, ids: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        """Raises unless a call's ids, and its other arguments, are dicts of known features."""
        known = self._features
        for argument, given in {"features": ids, **others}.items():
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"Layer '{self.name}' needs `{argument}` as a dict by the features' names. "
                    f"Received: {type(given).__name__}"
                )
            if unknown := [name for name in given if name not in known]:
                raise ValueError(
                    f"Layer '{self.name}' was given `{argument}` for the unknown features "
                    f"{unknown}. Its features are {list(known)}."
                )
            if missing := [name for name in self._given(given) if ids.get(name) is None]:
                raise ValueError(f"Layer '{self.name}' has {argument}, but no ids, for {missing}.")
        if not self._given(ids):
            raise ValueError(f"Layer '{self.name}' needs some of the features {list(known)}.")

    @tf.autograph.experimental.do_not_convert
    def __call__(self, features: Any, weights: Any = None, **kwargs: Any) -> Any:
        queries = kwargs.pop("queries") if "queries" in kwargs and masks.may_score(self) else None
        if self._nest is not None and queries is not None:
            raise ValueError(f"Layer '{self.name}' takes no `queries`, as it pools every feature.")
        features, weights = self._unpacked(features), self._unpacked(weights, "weights")
        given_too = ("weights", weights), ("queries", queries)
        others = {argument: given for argument, given in given_too if given is not None}
        is_dict = isinstance(features, Mapping)
        self._check_names(features if is_dict else self._features, others)
        if is_dict:
            ids = {
                name: forms.as_ids(given, FeatureName(name), self._table_of(name))
                for name, given in features.items()
                if given is not None
            }
        else:
            ids = joined.as_matrix(features, self.name, self._tables_by_feature())
            self._is_ordered = True
        if weights:
            kwargs["weights"] = self._packed(_as_floats(weights, "weights"))
        if queries := {name: q for name, q in (queries or {}).items() if q is not None}:
            queries = kwargs["queries"] = _as_floats(queries, "queries")
        if queries and (not is_dict or self._output != "dict"):
            raise ValueError(
                f"Layer '{self.name}' takes `queries` only with a dict of features and "
                'output="dict", because scores are not rows that could be joined.'
            )
        with masks.keeping(masks.of_queries(queries, kwargs) if queries else {}):
            return super().__call__(self._packed(ids), **kwargs)

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        features: Mapping[str, AnyTensor] | tf.Tensor,
        weights: Mapping[str, AnyTensor] | None = None,
        training: bool | None = None,
        queries: Mapping[str, AnyTensor] | None = None,
        queries_mask: Mapping[str, AnyTensor] | None = None,
    ) -> Any:
        """Looks features up. As with any Keras layer, write `collection(features)`.

        A call may leave features out, and a step may make several calls, as two towers do. A
        collection from `from_keras_rs` instead takes and returns all its features, in their nest.

        Args:
            features: A dict with each feature's ids, or one matrix with a column for each feature.
                A matrix with `output="concat"` or `"stack"` is the fastest form.
            weights: A dict with a weight for each id, for any features that have a `combiner`.
            training: As in `DynamicEmbedding.call`.
            queries: A dict of queries, as in `DistEmbedding.call`, for any features that have no
                `combiner`. It needs a dict of features and `output="dict"`.
            queries_mask: The masks of the queries, which Keras passes by itself.

        Returns:
            A dict with a tensor for each given feature, or one tensor, as `output` says.

        Raises:
            TypeError: Ids have a type that their table does not take, or `weights` or `queries`
                is not a dict.
            ValueError: A feature is unknown, or the shapes do not fit.
            tf.errors.InvalidArgumentError: An id is outside a table that refuses such ids.

        Example:
            >>> from tf_sparse import DistEmbeddingCollection, Table
            >>> tables = {"user": Table(1000, 8), "item": Table(5000, 8), "hour": Table(24, 8)}
            >>> DistEmbeddingCollection(tables, output="stack")([[3, 7, 23], [5, 9, 0]]).shape
            TensorShape([2, 3, 8])
        """
        features, weights = self._unpacked(features), self._unpacked(weights, "weights")
        given = self._inputs_of(features, weights or {}, queries or {})
        if self._nest is not None:
            given = [
                one._replace(weights=None) if ignores_weights(one.options, one.ids) else one
                for one in given
            ]
        if self._output == "dict":
            # In the order of the stacked rows, so that the update can sort each table's ids apart.
            outputs = self._look_up(sorted(given, key=lambda one: (one.table, one.name)), training)
            return self._packed({str(one.name): outputs[one.name] for one in given})
        inputs = joined.with_neighbours_joined(list(map(self._standardized, given)))
        shape = self.compute_output_shape({one.name: one.ids.shape for one in given})
        sums = self._read([one.table for one in given], inputs, training)
        return tf.cast(joined.join(inputs, sums, shape), self.compute_dtype)

    def _inputs_of(
        self, features: Any, weights: Mapping[str, AnyTensor], queries: Mapping[str, AnyTensor]
    ) -> list[Given]:
        """Lists what a call gives for each feature, in the order of the layer's `features`."""
        is_matrix = not isinstance(features, Mapping)
        if is_matrix and not features.shape[1:].is_fully_defined():
            features = tf.ensure_shape(features, [None, len(self._features)])
        ids = self._by_name(features)
        return [
            Given(
                FeatureName(name),
                self._features[name].table,
                self._table_of(name),
                ids[name],
                weights.get(name),
                queries.get(name),
                (features, place) if is_matrix and not weights else None,
            )
            for place, name in enumerate(self._given(ids))
        ]

    def compute_mask(self, features: Any, previous_mask: object = None) -> Any:
        if self._output == "concat" or self._nest is not None:
            return None
        ids, kept = self._by_name(features), masks.kept()
        by_name = {
            name: kept[name] if name in kept else self._table_of(name).mask_of(ids[name])
            for name in self._given(ids)
        }
        return by_name if self._output == "dict" else joined.stacked_mask(list(by_name.values()))

    def compute_output_shape(self, input_shape: Any) -> Any:
        if input_shape is not None:
            input_shape = self._unpacked(input_shape)
        if not isinstance(input_shape, Mapping):
            input_shape = dict.fromkeys(self._features, self._shape_if_known(input_shape)[:1])
        names = self._given(input_shape)
        shapes = {
            name: forms.output_shape(self._table_of(name), input_shape[name]) for name in names
        }
        if self._output == "dict":
            return self._packed(shapes)
        return joined.output_shape(self._output, shapes)

    def compute_output_spec(
        self,
        features: Any,
        weights: Mapping[str, AnyTensor] | None = None,
        training: bool | None = None,
        queries: Mapping[str, AnyTensor] | None = None,
        queries_mask: Mapping[str, AnyTensor] | None = None,
    ) -> Any:
        features, weights = self._unpacked(features), self._unpacked(weights, "weights")
        ids, dtype = self._by_name(features), self.compute_dtype
        specs = {}
        for name in self._given(ids):
            inputs = ids[name], (weights or {}).get(name), (queries or {}).get(name)
            specs[name] = output_spec(FeatureName(name), self._table_of(name), *inputs, dtype)
        if self._output == "dict":
            return self._packed(specs)
        shapes = {name: spec.shape for name, spec in specs.items()}
        return keras.KerasTensor(joined.output_shape(self._output, shapes), dtype)

    def get_config(self) -> dict[str, Any]:
        # Lists of pairs, because Keras reads a meaning into some keys of a dict.
        tables = self._tables.options.items()
        return {
            **super().get_config(),
            "tables": [[name, TableOptions.get_config(table)] for name, table in tables],
            **wiring_of(self),
            **({} if self._nest is None else {"nest": self._nest.as_config()}),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DistEmbeddingCollection":
        tables = {name: TableOptions.from_config(options) for name, options in config["tables"]}
        features = {name: Feature(*arguments) for name, *arguments in config["features"]}
        options = {**config, "tables": tables, "features": features}
        nest = options.pop("nest", None)
        layer = cls(**options)
        if nest is not None:
            layer._nest = Nest.from_config(nest)
        return layer


def _as_floats(given: Mapping[str, Any], argument: str) -> dict[str, Any]:
    return {name: forms.as_floats(given[name], FeatureName(name), argument) for name in given}


def wiring_of(layer: DistEmbeddingCollection) -> dict[str, Any]:
    """Returns the config less the tables, whose optimizers may have a schedule that has none."""
    features = [[name, *as_config(feature)] for name, feature in layer._features.items()]
    return {"features": features, "output": layer._output}


def order_of_features(layer: DistEmbeddingCollection) -> list[str] | None:
    """Returns the features' names, if their order decides what the layer computes."""
    return list(layer._features) if layer._is_ordered else None


def _check_dict(argument: str, value: object, kind: type | UnionType, expected: str) -> None:
    if not isinstance(value, Mapping) or not value:
        raise ValueError(f"`{argument}` must be a dict that is not empty. Received: {value!r}")
    for name, entry in value.items():
        if not (isinstance(name, str) and name and isinstance(entry, kind)):
            raise ValueError(
                f"`{argument}` must map each name to {expected}. Received: {name!r}: {entry!r}"
            )
