"""Serves exports where tf_sparse cannot be imported: see `exported.without_the_plugin`."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

sys.modules["tf_sparse"] = None  # importing it now fails

path, answers = Path(sys.argv[1]), []
for export, changes, inputs in pickle.loads(path.read_bytes()):
    loaded = tf.saved_model.load(str(export))
    for change in changes:
        loaded.signatures["update"](**np.load(change))
    outputs = loaded.signatures["predict"](**{k: tf.constant(v) for k, v in inputs.items()})
    answers.append({name: output.numpy() for name, output in outputs.items()})
path.write_bytes(pickle.dumps(answers))
