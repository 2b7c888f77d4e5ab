"""Reads docs/moving-in.md, and has the batches on which both halves of a recipe are trained.

The other libraries' environments import this file too, so it needs only NumPy.
"""

import re
from pathlib import Path

import numpy as np

PAGE = (Path(__file__).parents[2] / "docs/moving-in.md").read_text("utf-8")
TRAINING = "# Train here.\n"
RATE, STEPS, BATCH = 0.1, 4, 12

# Each recipe is tried with its own optimizer, and with these from the page's table.
OWN = "the recipe's"
OPTIMIZERS = {
    "TensorFlow Recommenders": [
        "tf.keras.optimizers.Adagrad",
        "tf.keras.optimizers.legacy.Adagrad",
    ],
    "TFRA": ["tf.keras.optimizers.legacy.Adagrad", "tf.keras.optimizers.legacy.Adam"],
    "DGL": ["dgl.optim.SparseAdagrad", "dgl.optim.SparseAdam"],
    "TorchRec": ["torch.optim.Adagrad", "torchrec.optim.RowWiseAdagrad"],
}
JAGGED_KEYS = ["past", "user", "song"]  # not in the order of the outputs


def halves(section):
    """Returns the other library's block, and ours."""
    text = PAGE.split(f"\n## {section}\n")[1].split("\n## ")[0]
    theirs, ours = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return theirs, ours


def settings_for(optimizer):
    """Returns the call that the page's table gives in place of another library's optimizer."""
    (call,) = re.findall(rf"^\| `{re.escape(optimizer)}`.* \| `(.*)` \|$", PAGE, re.MULTILINE)
    return call


def batches(section):
    """Returns for each step the ids, which repeat, and the gradient of the output.

    Some columns' gradients are so small that a wrong epsilon shows.
    """
    random, steps = np.random.RandomState(0), []  # whose stream no version of NumPy changes
    for step in range(STEPS):
        picks = random.randint(5, size=BATCH) + step % 2 * 2
        if section == "TensorFlow Recommenders":
            titles = ["Brazil", "unknown", "Amélie", "Vertigo", "Vertigo", "Casablanca", ""]
            ids, width = [np.array(titles, object)[picks]], 8
        elif section == "TFRA":
            users = np.array([0, -5, 2**63 - 1, -(2**63), 2**53 + 1, 2, 3])
            pages = np.array(["/a", "", "/é", "7", "/a b", "/" + "long" * 20, "/A"], object)
            ids, width = [users[picks], pages[picks[::-1]]], 16
        elif section == "DGL":
            ids, width = [picks.astype("int64") * 16], 8
        else:
            lengths = random.randint(4, size=len(JAGGED_KEYS) * BATCH)
            ids, width = [random.randint(50, size=lengths.sum()).astype("int64"), lengths], 16
        scales = 10.0 ** -(np.arange(width) % 8 + (4 if section == "TorchRec" else 0))
        steps.append((ids, (random.normal(size=(BATCH, width)) * scales).astype("float32")))
    return steps
