import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gc
import signal
from pathlib import Path

import hypothesis
import keras
import pytest
import sampling
import stand_in
import tensorflow as tf
import thrift

# For the programs that tests start.
ROOT = Path(__file__).parents[1]
SUPPORT = [ROOT, ROOT / "tests/support", ROOT / "examples", ROOT / "build_support"]
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, SUPPORT))

if path := os.environ.get("STAND_IN_GPU"):  # for gpu/test_stand_in.py
    stand_in.load(path)

(CPU,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(CPU, [tf.config.LogicalDeviceConfiguration()] * 3)

thrift.apply()
thrift.reserve_stack(pytest.CallInfo.from_call.__func__)  # which runs each test and fixture

# A shell makes its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


# These take longest, and so must not be the last to start.
LONGEST = ["test_stand_in.py", "test_multi_worker.py", "test_trainer.py", "test_one_process.py"]


@pytest.hookimpl(trylast=True)  # so that it samples only what `-k` has chosen
def pytest_collection_modifyitems(config, items):
    if spare := set(sampling.left_out(items)):
        config.hook.pytest_deselected(items=list(spare))
        items[:] = [item for item in items if item not in spare]
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    gc.freeze()  # so that later tests neither search nor free this one's graphs
