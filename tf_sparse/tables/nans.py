"""Finds NaN, or inf, in values that are on their way to a file, and says where it is.

Callers look at the dense weights before the tables. A NaN in those has spread to every row of a
batch, and the advice to reset some rows would then mislead.
"""

import numpy as np
import tensorflow as tf

_MOST_NAMED = 5


class NanError(ValueError):
    """Values were not written to a file, because they hold NaN or inf."""


def find(
    name: str, values: tf.Tensor | np.ndarray, ids: range | np.ndarray | None, or_inf: bool = False
) -> str | None:
    """Returns sentences that name the weight and the remedy, or None if `values` have no NaN.

    Args:
        name: The path of the weight, the table or the optimizer state.
        values: All of a weight, or some rows of a table.
        ids: For a table the id of each row, and otherwise None.
        or_inf: Whether inf counts too.
    """
    if not tf.as_dtype(values.dtype).is_floating:
        return None
    values = np.asarray(values)
    is_bad = ~np.isfinite(values) if or_inf else np.isnan(values)
    if not is_bad.any():
        return None
    what = "NaN" if np.isnan(values).any() else "inf"
    if ids is None:
        return f"'{name}' holds {what}. Load a checkpoint from before it did."
    bad = np.asarray(ids)[is_bad.reshape(len(is_bad), -1).any(1)].tolist()
    listed = ", ".join(map(str, bad[:_MOST_NAMED]))
    listed += f" and at least {len(bad) - _MOST_NAMED:,} more" if len(bad) > _MOST_NAMED else ""
    return (
        f"'{name}' holds {what} for the {'id' if len(bad) == 1 else 'ids'} {listed}. Start such "
        "rows afresh with the layer's `reset_rows`, or load a checkpoint from before it did."
    )


def refuse(
    name: str, values: tf.Tensor | np.ndarray, ids: range | np.ndarray | None, outcome: str
) -> None:
    """Raises what `find` says. `outcome` is a sentence such as "Nothing was exported."."""
    if message := find(name, values, ids):
        raise NanError(f"{message} {outcome}")
