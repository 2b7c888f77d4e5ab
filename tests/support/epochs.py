"""Epochs that need no trace, for tests of checkpoints and callbacks."""

import helpers
import keras

from tf_sparse.compat.keras.models import resumed_epoch


def pretend_to_fit(model, callbacks, logs, steps=1, initial_epoch=0):
    """Calls the callbacks as `fit` does. `logs` has those of each epoch, from epoch 0 on."""
    callbacks, model.stop_training = keras.callbacks.CallbackList(callbacks, model=model), False
    model._initial_epoch = None
    callbacks.on_train_begin()
    for epoch in range(resumed_epoch(model) or initial_epoch, len(logs)):
        callbacks.on_epoch_begin(epoch)
        for step in range(steps):
            callbacks.on_train_batch_end(step)
        callbacks.on_epoch_end(epoch, dict(logs[epoch]))
        if model.stop_training:
            break
    callbacks.on_train_end()


def fit(model, *arguments, **options):
    """`helpers.fit` with eager steps, of which so few take less time than tracing them."""
    model.run_eagerly = True
    return helpers.fit(model, *arguments, **options)
