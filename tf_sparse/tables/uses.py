"""The things that some kinds of table cannot be used for. Each kind lists its refusals."""

import enum


class Use(enum.Enum):
    """Something that a caller is about to do with a table. The value names it in a message."""

    XLA = "XLA"
    VECTORIZED_MAP = "tf.vectorized_map"
    RECOMPUTATION = "`keras.remat` or `tf.recompute_grad`"
    STATELESS_CALL = "`stateless_call`"
    GRADIENT_WITHOUT_TRAINING = "a gradient of a lookup that was traced outside any tape"
    SAVED_FUNCTION = "a function in a stock SavedModel"
    SAVED_MODEL = "a stock SavedModel"
    TF_CHECKPOINT = "a tf.train.Checkpoint"
    VARIABLES = "reading or writing its variable"
    WHOLE_TABLE = "`get_table` or `set_table`"
    LISTING = "`keys` or `stats`"
    STOCK_OPTIMIZER = "a stock optimizer"
    STOCK_LOSS_SCALING = "keras.optimizers.LossScaleOptimizer"
    SWAPPED_AVERAGES = "SwapEMAWeights"
