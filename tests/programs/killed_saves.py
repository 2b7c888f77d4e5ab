"""Kills a job that saves again and again: `killed_saves.py FOLDER WORKERS KILLS`.

Each restart must find one whole checkpoint. It goes on past KILLS until a kill has fallen inside a
save. Forking before TensorFlow's runtime starts spares each victim the import.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
import traceback
from pathlib import Path

import keras
import local_cluster
import numpy as np
import private_network

import tf_sparse
from tf_sparse.saving import contents, files

FOLDER, WORKERS, KILLS = Path(sys.argv[1]), *map(int, sys.argv[2:])
contents.PIECE_BYTES = 2000


def generations():
    return sum(path.is_dir() for path in FOLDER.iterdir())


def write_with_room_for_two(*arguments, write=files.write):
    assert generations() <= 2
    write(*arguments)


def victim(tell, is_first):
    files.write = write_with_room_for_two
    strategy = tf_sparse.distribute.MultiWorkerMirroredStrategy() if WORKERS > 1 else None
    with strategy.scope() if strategy else contextlib.nullcontext():
        table = tf_sparse.DistEmbedding(999, 4, "zeros", num_shards=2)
        model = keras.Sequential([keras.Input((), dtype="int64"), table, keras.layers.Dense(1)])
    if not is_first:
        tf_sparse.load_checkpoint(model, FOLDER)
    value = model.weights[-1].numpy()[0]
    assert is_first or (value > 0 and all(np.all(array == value) for array in model.get_weights()))
    while True:
        value += 1
        model.set_weights([weight * 0 + value for weight in model.get_weights()])
        start = time.perf_counter()
        tf_sparse.save_checkpoint(model, FOLDER)
        tell(time.perf_counter() - start)


def start(index, addresses, pipe, is_first):
    if child := os.fork():
        return child
    try:
        signal.alarm(120)
        config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        os.environ["TF_CONFIG"] = json.dumps(config)
        victim(lambda seconds: index or os.write(pipe, b"%20f" % seconds), is_first)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if WORKERS > 1:
    private_network.require()
random.seed(0)
left = []
while len(left) < KILLS or (2 not in left and len(left) < 10 * KILLS):
    (hear, pipe), addresses = os.pipe(), local_cluster.free_addresses(WORKERS)
    children = [start(index, addresses, pipe, not left) for index in range(WORKERS)]
    os.close(pipe)
    try:
        seconds = [float(os.read(hear, 20)) for _ in range(2)][1]
        for child in random.sample(children, WORKERS):  # one after the other
            time.sleep(random.random() * seconds)
            os.kill(child, signal.SIGKILL)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    left.append(generations())
    print("left", left[-1], flush=True)
