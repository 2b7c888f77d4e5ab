"""Decides which saved optimizer fills which of today's, and builds those that are not built."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TypeAlias

import keras

from tf_sparse.saving import contents, optimizers, slots
from tf_sparse.saving.history import Unclaimed
from tf_sparse.saving.manifest import COMPILED, Manifest, OptimizerEntry, by_optimizer
from tf_sparse.saving.matching import Matching
from tf_sparse.saving.optimizers import Found
from tf_sparse.tables import turns
from tf_sparse.tables.owners import owner_of
from tf_sparse.tables.shard import shards_of

Choice: TypeAlias = bool | keras.Optimizer | Sequence[keras.Optimizer]
_Test: TypeAlias = Callable[[OptimizerEntry, OptimizerEntry], object]

_NONE_SAVED = "no optimizer was saved"
_SHARED = "its optimizer also trains weights outside this model"


def given_in(choice: Choice) -> list[keras.Optimizer] | None:
    """Returns the optimizers that the user asked to fill, or None for the model's."""
    if not isinstance(choice, keras.Optimizer | list | tuple) and choice in (True, False, None):
        return None if choice else []
    given = list(choice) if isinstance(choice, list | tuple) else [choice]
    if not all(isinstance(optimizer, keras.Optimizer) for optimizer in given):
        raise TypeError(
            f"`optimizer` must be True, False, an optimizer or a list of them. Received: {choice!r}"
        )
    return list({id(optimizer): optimizer for optimizer in given}.values())


class Filling:
    """Adds optimizer state to a matching whose weights have been matched.

    Attributes:
        contents: The model's weights, and the state of all the optimizers that were considered.
        considered: Those optimizers.
        filled: Those of them that get saved state.
        unclaimed: The saved state for which there is no optimizer, if the user may not know that.
    """

    def __init__(
        self,
        manifest: Manifest,
        model: keras.Model,
        given: list[keras.Optimizer] | None,
        matching: Matching,
        processes: int,
    ) -> None:
        self._manifest, self._model, self._matching = manifest, model, matching
        self._was_given = given is not None
        self.considered = self._candidates(given, processes)
        self.contents = contents.contents_of(model, self.considered)
        # Their step counters and rates count for other weights too, so only the user may set them.
        self._shared = {
            position
            for position, entry in enumerate(self.considered)
            if given is None and optimizers.is_shared(entry, model)
        }
        # The saved optimizers, with their weights under the keys that the model has for them.
        keys = {source.key: key for key, source in matching.sources.items()}
        self._saved = [
            dataclasses.replace(entry, weights=[keys[k] for k in entry.weights if k in keys])
            for entry in manifest.optimizers
        ]
        self._sources: dict[int, int] = {}  # each saved one's position, by that of today's
        self._pair()
        self.filled = [self.considered[position].optimizer for position in self._sources]
        if not all(optimizer.built for optimizer in self.filled):
            self._build()
            self.contents = contents.contents_of(model, self.considered)
        self._match_state()
        self.unclaimed: Unclaimed | None = None
        if given != [] and not matching.skip_mismatch:
            self._tell_of_the_rest()

    def _candidates(self, given: list[keras.Optimizer] | None, processes: int) -> list[Found]:
        """Returns the optimizers that could be filled: those given, or else the model's."""
        if given is None and not all(entry.attribute for entry in self._manifest.optimizers):
            return optimizers.all_of(self._model, processes)
        known = optimizers.known_to(self._model)
        attributes = {id(optimizer): attribute for optimizer, attribute in known}
        if given:  # a table's optimizer goes with the table
            own = [optimizer for optimizer, _ in known if optimizers.is_of_a_table(optimizer)]
            given = list(dict.fromkeys([*given, *own]))
        return known if given is None else [Found(o, attributes.get(id(o))) for o in given]

    def _unpaired(self) -> tuple[dict[int, OptimizerEntry], dict[int, OptimizerEntry]]:
        """Returns the saved optimizers and today's that have no partner yet, by position."""
        settled = {*self._sources, *self._shared}
        return (
            {i: entry for i, entry in enumerate(self._saved) if i not in self._sources.values()},
            {i: e for i, e in enumerate(self.contents.optimizers) if i not in settled},
        )

    def _pair(self) -> None:
        """Pairs optimizers by name, attribute, weights and last order. Refuses a doubtful rest."""
        tests: list[_Test] = [
            lambda old, new: old.name and old.name == new.name,
            _held_alike,
            lambda old, new: new.weights and set(old.weights) == set(new.weights),
            lambda old, new: set(old.weights) & set(new.weights),
            lambda old, new: not (old.weights and new.weights),
        ]
        for test in tests:
            self._pair_where(test)
        saved, current = self._unpaired()
        for old in saved.values():
            for new in current.values():
                are_apart = old.weights and new.weights and set(old.weights).isdisjoint(new.weights)
                if _may_fill(old, new) and not are_apart:
                    self._matching.refuse_state(
                        f"It is unclear which of {[str(entry) for entry in saved.values()]} is for "
                        f"{new}. Pass as many as were saved in `optimizer=`, or build each for its "
                        "weights first."
                    )
                elif _held_alike(old, new) or self._was_given:
                    self._matching.refuse_state(
                        f"It has the state of {old}, but the model has {new}."
                        + ("" if old.kind != new.kind else " They differ in name or in weights.")
                    )

    def _pair_where(self, test: _Test) -> None:
        """Pairs optimizers that pass the test. Equally many that pass alike go in order."""
        saved, current = self._unpaired()
        fitting = {
            position: [i for i, old in saved.items() if _may_fill(old, new) and test(old, new)]
            for position, new in current.items()
        }
        for sources in fitting.values():
            rivals = [position for position in fitting if set(fitting[position]) & set(sources)]
            if len(rivals) == len(sources) and all(fitting[r] == sources for r in rivals):
                self._sources |= zip(rivals, sources, strict=True)

    def _build(self) -> None:
        """Builds each optimizer for the weights that it trained, the main one for the rest too."""
        shards = {key: shards_of(variable) for key, variable in self.contents.variables.items()}
        trained = {
            position: {id(shard) for key in self._saved[source].weights for shard in shards[key]}
            for position, source in self._sources.items()
        }
        taken = set().union(*trained.values())
        for position, ids in trained.items():
            optimizer, attribute = self.considered[position]
            is_main = attribute == COMPILED or len(self._saved) == 1
            weights = [
                weight
                for weight in self._model.trainable_variables
                if id(weight) in ids or (is_main and (id(weight) not in taken or owner_of(weight)))
            ]
            if not optimizer.built:
                with self._model.distribute_strategy.scope(), turns.uninterrupted():
                    optimizer.build(weights)

    def _match_state(self) -> None:
        """Matches the arrays of paired optimizers, and notes why the others' are left out."""
        manifest, matching = self._manifest, self._matching
        saved_state = by_optimizer(manifest.optimizers, manifest.optimizer)
        entries = self.contents.optimizers
        for position, state in enumerate(by_optimizer(entries, self.contents.state)):
            if position not in self._sources:
                saved_kinds = ", ".join(map(str, self._saved))
                reason = f"the checkpoint is of {saved_kinds}" if self._saved else _NONE_SAVED
                reason = _SHARED if position in self._shared else reason
                matching.reasons |= {array.key: reason for array in state}
                continue
            saved, trained = saved_state[self._sources[position]], set(entries[position].weights)
            if manifest.version < 3:  # which told a weight's state by the order of the model
                state = slots.with_weights(state, self.contents.weights, trained)
            if manifest.version == 1:
                sources = {s.key for key, s in matching.sources.items() if key in trained}
                saved = slots.with_weights(saved, manifest.model, sources)
            matching.match_state(saved, state, trained)
        for position, entry in self._unpaired()[0].items():
            reason = f"no optimizer took the state of {entry}"
            matching.notes |= {array.key: reason for array in saved_state[position]}

    def _tell_of_the_rest(self) -> None:
        """Warns of unpaired optimizers, unless the model was loaded uncompiled, to predict."""
        saved, current = self._unpaired()
        if self._was_given and current:
            warnings.warn(
                f"The checkpoint has no state for {', '.join(map(str, current.values()))}, which "
                "goes on from the state that it has.",
                stacklevel=4,
            )
        # One that was passed over goes on with the state that it has, so nobody misses its copy.
        shared = [self.contents.optimizers[position] for position in self._shared]
        saved = {
            position: old
            for position, old in saved.items()
            if old.attribute or not any(_may_fill(old, new) for new in shared)
        }
        if not saved:
            return
        names = [str(entry) for entry in saved.values()]
        # Versions 1 and 2 do not list the weights, but their one optimizer trained them all.
        every = self.contents.variables
        weights = {key for entry in saved.values() for key in entry.weights or every}
        self.unclaimed = Unclaimed(self._manifest.generation, names, weights)
        is_trained = sum(not optimizers.is_of_a_table(o) for o, _ in self.considered) > len(shared)
        if is_trained or any(entry.attribute != COMPILED for entry in saved.values()):
            warnings.warn(
                f"The checkpoint's state of {', '.join(names)} went into no optimizer. To go on "
                "training, pass yours as `optimizer=`. For the weights alone, pass "
                "optimizer=False.",
                stacklevel=4,
            )


def _held_alike(old: OptimizerEntry, new: OptimizerEntry) -> bool:
    return old.attribute is not None and old.attribute == new.attribute


def _may_fill(old: OptimizerEntry, new: OptimizerEntry) -> bool:
    """Whether they are of one class, and have no two given names unless they are held alike."""
    renamed = old.name and new.name and old.name != new.name
    return old.kind == new.kind and (not renamed or _held_alike(old, new))
