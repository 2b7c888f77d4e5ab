"""Explains the loss of a parameter server."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf


@contextlib.contextmanager
def naming_lost_servers() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        server = re.search(r"from remote target (/job:ps/replica:0/task:\d+)", error.message)
        gone = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
        if server and (gone or "context_id" in error.message):
            raise tf.errors.UnavailableError(
                None,
                None,
                f"Lost the parameter server {server[1]}, and with it a part of the model. Start "
                "the server and this program again. With tf_sparse.callbacks.BackupAndRestore, "
                "`fit` then resumes from its last backup.",
            ) from error
        raise
