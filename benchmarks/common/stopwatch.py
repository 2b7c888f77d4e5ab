"""Times the steps of a `fit` in the caller's own process."""

import time

import keras


class Stopwatch(keras.callbacks.Callback):
    """Has the mean `milliseconds` of the last epoch's steps, without the start of `fit`."""

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.milliseconds = 1000 * (time.perf_counter() - self._start) / self.params["steps"]
