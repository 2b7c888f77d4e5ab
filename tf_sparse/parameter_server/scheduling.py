"""Keeps new steps from being scheduled while another thread saves, loads or changes the tables.

That thread takes its turn at the tables, and waits for the steps that are scheduled already. Those
run elsewhere and take no turn, so scheduling one must.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from tf_sparse.parameter_server.steps import Coordinator, RemoteValue
from tf_sparse.tables import turns
from tf_sparse.tables.storage import Storage


class _Schedule:
    """Stands in for the `schedule` of one coordinator, which a user's own loop calls too."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._stock = coordinator.schedule
        self.arrays: weakref.WeakSet[Storage] = weakref.WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> RemoteValue:
        with turns.between_steps(list(self.arrays)):
            return self._stock(*args, **kwargs)


def take_turns_at(coordinator: Coordinator, arrays: Iterable[Storage]) -> None:
    """From now on, the coordinator schedules nothing during another thread's turn at these."""
    if not isinstance(coordinator.schedule, _Schedule):
        coordinator.schedule = _Schedule(coordinator)
    coordinator.schedule.arrays.update(arrays)
