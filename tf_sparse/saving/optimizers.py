"""Finds every optimizer that trains a model, whether or not the model was compiled with it."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import keras

from tf_sparse.compat.keras.models import alive, compiled_with, trained_by
from tf_sparse.optimizers.state import StatefulOptimizer, state_of
from tf_sparse.saving.manifest import COMPILED
from tf_sparse.saving.names import named_layers
from tf_sparse.tables.shard import Shard, Weight, backing
from tf_sparse.tables.trainers import was_replaced, wrapped_by

# Optimizers are looked for in lists and dicts within these bounds. Longer ones are vocabularies.
_DEEPEST, _LONGEST = 3, 1000


class Found(NamedTuple):
    optimizer: keras.Optimizer
    attribute: str | None  # where the model holds it, such as "tower/optimizers/1", if it does


def known_to(model: keras.Model) -> list[Found]:
    """Returns the optimizers that the model holds, and then those that trained its tables."""
    found: list[Found] = []
    for layer, names in named_layers(model):
        owner = names if names or layer is model else ["<layer>"]
        # An optimizer goes by its own attribute, and not by TensorFlow's record of attributes.
        held = sorted(
            vars(layer).items(), key=lambda item: not isinstance(item[1], keras.Optimizer)
        )
        for attribute, value in held:
            found += _inside(value, [*owner, attribute], _DEEPEST)
    found.sort(key=lambda entry: entry.attribute != COMPILED)
    shards = (weight for weight in model.weights if isinstance(weight, Shard))
    used = (optimizer for shard in shards for optimizer in list(shard.storage.optimizers))
    found += [Found(optimizer, None) for optimizer in used if not was_replaced(optimizer)]
    return _outermost(found)


def all_of(model: keras.Model, processes: int) -> list[Found]:
    """Returns the optimizers `known_to` the model, and any that train only its other weights.

    Such weights do not tell us who writes them, so this asks Python's collector for the optimizers
    that are alive. That takes a moment, and is left out if the model holds one for each weight.
    """
    known = known_to(model)
    trained = {id(backing(v)) for entry in known for v in variables_of(entry.optimizer)}
    if all(entry.attribute for entry in known) and trained.issuperset(
        id(backing(variable)) for variable in model.trainable_weights
    ):
        return known
    found = _outermost([*known, *_alive_for(model)])
    if any(not entry.attribute for entry in found) and max(len(found), processes) > 1:
        del known, found
        gc.collect()  # or one that was replaced would be found until the collector happens to run
        return _outermost([*known_to(model), *_alive_for(model)])
    return found


def is_shared(entry: Found, model: keras.Model) -> bool:
    """Whether the model does not hold the optimizer, and that also trains other weights."""
    inside = {id(backing(weight)) for weight in model.weights}
    trained = (id(backing(variable)) for variable in variables_of(entry.optimizer))
    return not entry.attribute and not inside.issuperset(trained)


def is_saved_with(entry: Found, model: keras.Model) -> bool:
    """Whether the model's checkpoint holds the optimizer. A tower's lacks the whole model's."""
    return entry.optimizer.built and not (
        is_shared(entry, model) and compiled_with(entry.optimizer)
    )


def _inside(value: object, path: list[str], depth: int) -> Iterator[Found]:
    """Yields the optimizers in an attribute's value, down to `depth` lists or dicts deep."""
    if isinstance(value, keras.Optimizer):
        yield Found(value, "/".join(path))
    elif depth and isinstance(value, Mapping | list | tuple) and len(value) <= _LONGEST:
        for key, item in list(value.items() if isinstance(value, Mapping) else enumerate(value)):
            if isinstance(item, keras.Optimizer | Mapping | list | tuple):
                yield from _inside(item, [*path, str(key)], depth - 1)


def _alive_for(model: keras.Model) -> list[Found]:
    """Returns the living optimizers that have updated the model, in order of first weight."""
    positions = {id(backing(weight)): index for index, weight in enumerate(model.weights)}
    found = []
    for candidate in alive(keras.Optimizer):
        if getattr(candidate, "built", False) and not was_replaced(candidate):
            trained = (id(backing(variable)) for variable in variables_of(candidate))
            places = [positions[key] for key in trained if key in positions]
            if places and any(_steps_of(candidate)):
                found.append((min(places), kind_of(candidate), candidate))
    return [Found(optimizer, None) for *_, optimizer in sorted(found, key=lambda a: a[:2])]


def _outermost(found: Sequence[Found]) -> list[Found]:
    """Returns each optimizer once, and none that another one wraps."""
    seen = {id(inner) for entry in found for inner in _nested(entry.optimizer)[1:]}
    result = []
    for entry in found:
        if id(entry.optimizer) not in seen:
            seen.add(id(entry.optimizer))
            result.append(entry)
    return result


def _nested(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizer, and all that it wraps at any depth."""
    return [optimizer, *(each for inner in wrapped_by(optimizer) for each in _nested(inner))]


def unwrapped(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that do this one's work: itself, unless it is a wrapper."""
    return [inner for inner in _nested(optimizer) if not wrapped_by(inner)]


def variables_of(optimizer: keras.Optimizer) -> list[Weight]:
    """Returns the variables that the optimizer was built for, in the order of their state."""
    return [variable for inner in unwrapped(optimizer) for variable in trained_by(inner)]


def kind_of(optimizer: keras.Optimizer) -> str:
    """Returns its class with those that it wraps, as in "LossScaleOptimizer(Adam)"."""
    inner = ", ".join(map(kind_of, wrapped_by(optimizer)))
    return type(optimizer).__name__ + (f"({inner})" if inner else "")


def is_of_a_table(optimizer: keras.Optimizer) -> bool:
    """Whether it is a layer's optimizer for tables that were given their own."""
    return isinstance(optimizer, StatefulOptimizer) and state_of(optimizer).owner is not None


def _steps_of(optimizer: keras.Optimizer) -> list[int]:
    """Returns how often the optimizer has been applied, and each that it wraps."""
    return [int(inner.variables[0].numpy()) for inner in _nested(optimizer)]


class StepWatch:
    """Notices steps that do not wait for their turn: those of stock optimizers, and under XLA."""

    def __init__(self, model: keras.Model, found: Sequence[Found]) -> None:
        self._model, self._found = model, found
        self._before = self._progress()

    def _progress(self) -> dict[int, tuple[list[int], int]]:
        """Returns each optimizer's steps and its number of variables, by its `id`."""
        found = (*self._found, *known_to(self._model))
        return {id(each): (_steps_of(each), len(each.variables)) for each, _ in found}

    def check(self, action: str, outcome: str) -> None:
        """Raises if an optimizer has taken a step, or has been built, since the watch began."""
        if any(self._before.get(key) != now for key, now in self._progress().items()):
            raise RuntimeError(
                f"Another thread trained the model '{self._model.name}' while it was being "
                f"{action}, with a stock optimizer or under XLA, whose steps do not wait. "
                f"{outcome} Do this in the thread that trains, for example in a callback."
            )
