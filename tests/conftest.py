import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gc
from pathlib import Path

import hypothesis
import keras
import pytest
import stand_in
import tensorflow as tf

# For the programs that tests start.
ROOT = Path(__file__).parents[1]
SUPPORT = [ROOT / "tests/support", ROOT / "examples", ROOT / "build_support"]
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, SUPPORT))

if path := os.environ.get("STAND_IN_GPU"):  # for gpu/test_stand_in.py
    stand_in.load(path)

(CPU,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 3)

# Tracing makes millions of objects, and searching them for cycles would take a third of the time.
gc.set_threshold(100_000, 20, 20)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
