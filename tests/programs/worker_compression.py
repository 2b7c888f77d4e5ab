"""Scenarios of worker.py in which gradients or rows travel compressed."""

import compressed
from worker_setup import FOLDER, STRATEGY

import tf_sparse


def compression(mode):
    return compressed.trajectory(STRATEGY, mode)


def poisoned(mode):
    return compressed.poisoned(STRATEGY, mode)


def wire(dtype):
    return compressed.rows_on_the_wire(STRATEGY, dtype)


def residuals(_):
    """Loads the test's checkpoint, takes a step, and resumes from a checkpoint of its own."""
    run, resumed = (compressed.Run(STRATEGY, compressed.MODES["top"]) for _ in range(2))
    tf_sparse.load_checkpoint(run.model, FOLDER / "residuals")
    run.step(lambda replica: compressed.gradients(replica, 4))
    tf_sparse.save_checkpoint(run.model, FOLDER / "residuals")
    tf_sparse.load_checkpoint(resumed.model, FOLDER / "residuals")
    return run.residuals(), resumed.residuals()
