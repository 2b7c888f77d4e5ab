"""What the callbacks that save checkpoints share."""

from typing import Any, TypeAlias

import keras

from tf_sparse import arguments
from tf_sparse.cluster.processes import Processes
from tf_sparse.saving.contents import transport_of

Logs: TypeAlias = dict[str, Any] | None


class SavingCallback(keras.callbacks.Callback):
    """Counts batches for `save_freq`."""

    def __init__(self, save_freq: str | int) -> None:
        super().__init__()
        if save_freq != "epoch" and not (arguments.is_integer(save_freq) and int(save_freq) > 0):
            raise ValueError(
                f'`save_freq` must be "epoch" or a positive integer. Received: {save_freq!r}'
            )
        self.save_freq = save_freq
        self._epoch = self._batch = self._unsaved = 0

    @property
    def _processes(self) -> Processes:
        return transport_of(self.model).processes

    @property
    def _verbose(self) -> bool:
        """Whether `fit` itself shows progress bars."""
        return (self.params or {}).get("verbose") in (1, "auto")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._epoch, self._batch = epoch, -1

    def _is_due_after(self, batch: int) -> bool:
        self._unsaved += batch - self._batch  # several, with `steps_per_execution`
        self._batch = batch
        if self.save_freq == "epoch" or self._unsaved < int(self.save_freq):
            return False
        self._unsaved = 0
        return True
