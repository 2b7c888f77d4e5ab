"""What a dynamic table cannot be used for, and what to do instead."""

from collections.abc import Mapping

from tf_sparse.tables.storage import Use

_CHECKPOINTS = "tf_sparse.save_checkpoint and load_checkpoint"


def _loses_keys(remedy: str, action: str = "{action}") -> str:
    """Returns the message for a use that knows only the variable, and not whose rows it holds."""
    return (
        f"'{{path}}' belongs to a dynamic table, so {action} would part its rows from their keys. "
        f"Use {remedy} instead."
    )


REFUSALS: Mapping[Use, str] = {
    Use.XLA: (
        "'{path}' is a dynamic table, which XLA cannot compile. Look the rows up outside the "
        "compiled function. For `fit`, create the layer before `compile`, as in the model's "
        "`__init__`, or pass jit_compile=False."
    ),
    Use.VECTORIZED_MAP: (
        "'{path}' is a dynamic table, so it cannot be looked up inside tf.vectorized_map. Call the "
        "layer on the whole batch: it takes ids of any rank."
    ),
    Use.RECOMPUTATION: (
        "'{path}' is a dynamic table, whose gradient cannot pass through {action}. Look the rows "
        "up outside."
    ),
    Use.STATELESS_CALL: _loses_keys("the layer's ordinary call"),
    Use.GRADIENT_WITHOUT_TRAINING: (
        "A lookup in the dynamic table '{path}' is being differentiated, but it was traced outside "
        "any tape, and so reads zeros for new keys. Call the model with `training=True` there, or "
        "freeze the table with `trainable=False`."
    ),
    Use.SAVED_FUNCTION: "It looks up the dynamic table '{path}'. Use tf_sparse.export.",
    Use.SAVED_MODEL: _loses_keys("tf_sparse.export", "this SavedModel"),
    Use.TF_CHECKPOINT: _loses_keys(_CHECKPOINTS),
    Use.VARIABLES: _loses_keys(
        f"the layer's `keys`, `get_rows` and `set_rows`, or {_CHECKPOINTS}, or to keep the best "
        "epoch tf_sparse.callbacks.ModelCheckpoint"
    ),
    Use.WHOLE_TABLE: (
        "Table '{path}' is dynamic, so its rows have keys and no order. Use `keys`, `get_rows` and "
        "`set_rows`."
    ),
    Use.STOCK_OPTIMIZER: "{action} cannot train '{path}', which is a dynamic table.",
    Use.STOCK_LOSS_SCALING: "{action} cannot check a dynamic table's gradient.",
    Use.SWAPPED_AVERAGES: _loses_keys("the averages that `fit` ends with"),
}
