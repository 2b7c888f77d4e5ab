"""Turns the configs of keras-rs into our tables and features. It reads only their attributes."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse.compat.keras.hooks import settings_of
from tf_sparse.layers.nest import Nest
from tf_sparse.optimizers.rules.adagrad import SparseAdagrad
from tf_sparse.optimizers.rules.adam import SparseAdam
from tf_sparse.optimizers.rules.ftrl import SparseFtrl
from tf_sparse.optimizers.rules.sgd import SparseSGD
from tf_sparse.step.inputs.features import AnyTensor
from tf_sparse.tables.fixed.table import Table
from tf_sparse.tables.table import TableOptions

# By the exact class, because a subclass may have another rule.
_OUR_OPTIMIZERS = {
    keras.optimizers.Adagrad: SparseAdagrad,
    keras.optimizers.Adam: SparseAdam,
    keras.optimizers.AdamW: SparseAdam,
    keras.optimizers.Ftrl: SparseFtrl,
    keras.optimizers.SGD: SparseSGD,
}
_DEFAULT_OPTIMIZER = "adam"
_OF_A_FEATURE = ("name", "table", "input_shape", "output_shape")
_OF_A_TABLE = ("vocabulary_size", "embedding_dim", "initializer", "optimizer", "placement")


class Converted(NamedTuple):
    """What a collection is made of."""

    tables: dict[str, Table]
    features: dict[str, str]
    nest: Nest


def convert(feature_configs: Any, table_optimizers: bool | None, out_of_range: str) -> Converted:
    """Converts a nest of `FeatureConfig`s, or raises and names what cannot be honoured."""
    nest = Nest.of(feature_configs)
    if nest.kind is None:  # a lone feature has no path
        nest = Nest(getattr(feature_configs, "name", None) or "feature")
    table_configs: dict[str, Any] = {}
    features: dict[str, str] = {}
    for name, config in nest.leaves_of(feature_configs):
        _check_feature(name, config)
        if name in features:
            raise ValueError(f"Two features have the path '{name}'. Take the dots out of the keys.")
        features[name] = config.table.name
        if table_configs.setdefault(config.table.name, config.table) is not config.table:
            raise ValueError(
                f"Two TableConfigs have the name '{config.table.name}'. For a shared table, give "
                "the features one object. For two tables, rename one."
            )
    if not features:
        raise ValueError(f"`feature_configs` has no feature. Received: {feature_configs!r}")
    tables = {}
    for name, config in table_configs.items():
        # Off TPUs keras-rs ignores its default, so a table that was given none never had Adam.
        is_default = config.optimizer == _DEFAULT_OPTIMIZER
        has_own = not is_default if table_optimizers is None else table_optimizers
        try:
            optimizer = _optimizer(config.optimizer) if has_own else None
            tables[name] = _table(config, optimizer=optimizer, out_of_range=out_of_range)
        except (TypeError, ValueError) as error:
            raise ValueError(f"TableConfig '{name}' cannot be converted: {error}") from error
    return Converted(tables, features, nest)


def ignores_weights(table: TableOptions, ids: AnyTensor) -> bool:
    """Whether keras-rs gives these ids their plain rows, even for a weight that is 0 or less."""
    return len(ids.shape) == 1 and table.combiner != "sum"


def _check_feature(name: str, config: Any) -> None:
    is_feature = all(hasattr(config, field) for field in _OF_A_FEATURE)
    if not (is_feature and all(hasattr(config.table, field) for field in _OF_A_TABLE)):
        kind = type(config)
        raise TypeError(
            f"Feature '{name}' must be a keras_rs.layers.FeatureConfig with a keras_rs.layers."
            f"TableConfig. Received: {kind.__module__}.{kind.__name__}"
        )
    given, width = tuple(config.input_shape), config.table.embedding_dim
    pooled = (*given[1:-1], width)  # no batch size is binding
    if not tf.TensorShape(tuple(config.output_shape)[1:]).is_compatible_with(pooled):
        raise ValueError(
            f"Feature '{name}' has output_shape={tuple(config.output_shape)}, but "
            f"input_shape={given} and embedding_dim={width} give {(*given[:1], *pooled)}, because "
            "the last axis is pooled. For a row for each id, give the ids a last axis of length 1."
        )


def _table(config: Any, **options: Any) -> Table:
    if config.placement not in ("auto", "default_device"):
        raise ValueError(
            f'placement={config.placement!r} is not available. With "auto", a large table is '
            "sharded over the strategy's devices."
        )
    if config.combiner is None:
        raise ValueError('`combiner` must be "mean", "sum" or "sqrtn". Received: combiner=None')
    initializer = "glorot_uniform" if config.initializer is None else config.initializer
    sizes = config.vocabulary_size, config.embedding_dim
    return Table(*sizes, initializer, combiner=config.combiner, **options)


def _optimizer(given: Any) -> keras.Optimizer | None:
    """Returns our optimizer with the same rule and options, and without any state."""
    if given is None or isinstance(given, tuple(_OUR_OPTIMIZERS.values())):
        return given
    stock = keras.optimizers.get(given) if isinstance(given, str) else given
    if type(stock) not in _OUR_OPTIMIZERS:
        raise ValueError(
            f"its `optimizer` must be one of {[kind.__name__ for kind in _OUR_OPTIMIZERS]} from "
            f"keras.optimizers, or one of tf_sparse's. Received: {type(stock).__name__}"
        )
    # Without their names, equal optimizers become one, and their tables can share a stack.
    return _OUR_OPTIMIZERS[type(stock)](**{**settings_of(stock), "name": None})
