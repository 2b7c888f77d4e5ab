"""Finds the weight that each array of optimizer state is for.

Keras's optimizers and ours say that only in the array's name: the momentum of "tower/top/kernel" is
called "tower_top_kernel_momentum".
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from tf_sparse.saving.manifest import Array

# The arrays of one variable, by the name of the table. A lone array has the name None.
_Tables = dict[str | None, Array]

_OUTSIDE = "outside"


def outside(number: int, name: str) -> Array:
    """Returns a stand-in for an optimizer's `number`th variable, which the model lacks."""
    return Array(f"{_OUTSIDE} {number}", "float32", [], name=name)


def is_outside(state: Array) -> bool:
    """Whether it is the state of a variable that the model lacks."""
    return (state.slot or "").startswith(_OUTSIDE)


def is_step_counter(state: Array) -> bool:
    return state.weight is None and state.variable == "iteration"


def with_weights(
    state: Sequence[Array], weights: Sequence[Array], trained: Collection[str]
) -> list[Array]:
    """Returns the state with `weight` and `slot` filled in.

    A slot has its optimizer's number, as in "0/momentum". `trained` has the trained weights' keys.
    """
    variables = _by_flattened_path(weights)
    counts, seen = Counter((array.variable, array.table) for array in state), Counter[object]()
    optimizer, result = -1, []
    for array in state:
        name, weight = array.variable, None
        optimizer += name == "iteration"  # which is each one's first variable
        slot = name if name in ("iteration", "learning_rate") else "other"
        prefixes = (name[: cut.start()] for cut in reversed(list(re.finditer("_", name))))
        if prefix := next(filter(variables.__contains__, prefixes), None):
            # Layers in different models may have one name. Their state comes in their order.
            candidates = [found for found in variables[prefix] if array.table in (None, *found)]
            active = [found for found in candidates if next(iter(found.values())).key in trained]
            candidates = active if len(active) == counts[name, array.table] else candidates
            if candidates and counts[name, array.table] % len(candidates) == 0:
                tables = candidates[seen[name, array.table] % len(candidates)]
                seen[name, array.table] += 1
                weight, slot = _owner(array, tables, name[len(prefix) + 1 :])
        slot = f"{optimizer}/{slot}"
        if weight and weight.startswith(_OUTSIDE):
            weight, slot = None, f"{_OUTSIDE} {slot}"
        seen[weight, slot] += 1
        slot += f" {seen[weight, slot]}" if seen[weight, slot] > 1 else ""
        result.append(dataclasses.replace(array, weight=weight, slot=slot))
    return result


def _owner(array: Array, tables: _Tables, slot: str) -> tuple[str, str]:
    """Returns the key of the weight among `tables` that the state is for, and its slot."""
    if array.table in tables:
        return tables[array.table].key, slot
    # A stock optimizer has one array for a whole stack, which fits only the very same stack.
    sizes = {name: table.shape[0] for name, table in tables.items()}
    return next(iter(tables.values())).key, f"{slot} of {sizes}"


def _by_flattened_path(weights: Sequence[Array]) -> dict[str, list[_Tables]]:
    """Groups the weights by variable, under paths with "_" for "/". Several may share a path."""
    variables: dict[str, list[_Tables]] = defaultdict(list)
    for array in weights:
        same = variables[array.path.replace("/", "_")]
        if not same or array.table is None or array.table in same[-1]:
            same.append({})
        same[-1][array.table] = array
    return dict(variables)
