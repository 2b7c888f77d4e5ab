import re

import pytest
import tensorflow as tf
from helpers import run_python

from tf_sparse import __main__ as self_check
from tf_sparse.ops import installation, library

REBUILD = "pip install --force-reinstall --no-deps"
WHEEL = {"libraries": {"2.21": "old.so", "2.22": "new.so"}}


@pytest.mark.parametrize(
    ("version", "name"), [("2.21.0", "old.so"), ("2.22.0", "new.so"), ("2.22.13", "new.so")]
)
def test_the_wheel_has_a_library_for_each_series(version, name):
    assert installation.library_name(WHEEL, version) == name


@pytest.mark.parametrize(
    ("build", "version", "served", "advised"),
    [
        ({"tensorflow": "2.22.0"}, "2.22.1", "2.22.0", "2.22.0"),
        *[
            (WHEEL, version, "2.21 and 2.22", "2.22.*")
            for version in ("2.2.1", "2.20.0", "2.23.0", "2.22.0-rc1", "2.22.0-dev20260101")
        ],
    ],
)
def test_other_tensorflow_version_gives_both_ways_out(build, version, served, advised):
    with pytest.raises(
        ImportError, match=f"built for TensorFlow {served}, but TensorFlow {version} is installed"
    ) as error:
        installation.library_name(build, version)
    error.match(REBUILD)
    error.match(f"pip install 'tensorflow(-cpu)?=={re.escape(advised)}'")


def test_a_user_of_tensorflow_cpu_is_not_told_to_add_tensorflow(tmp_path, monkeypatch):
    (tmp_path / "tensorflow_cpu-2.20.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="pip install 'tensorflow-cpu=="):
        installation.library_name(WHEEL, "2.20.0")


@pytest.mark.parametrize(
    ("preparation", "cause"),
    [
        ("sys.modules['tensorflow'] = None", "no TensorFlow is installed"),
        ("sys.path.insert(0, sys.argv[1])", "the installed one cannot be imported (old NumPy)"),
    ],
)
def test_import_names_a_missing_or_broken_tensorflow(preparation, cause, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise AttributeError('old NumPy')")
    program = f"""
import sys
{preparation}
try:
    import tf_sparse
except ImportError as error:
    print(error)
"""
    message = run_python("-c", program, tmp_path, fresh=True)
    assert cause in message and REBUILD in message


def test_missing_and_unloadable_library(tmp_path):
    with pytest.raises(ImportError, match="no compiled library") as error:
        installation.read_record(tmp_path)
    error.match(REBUILD)
    (tmp_path / "ops.so").write_text("not a library")
    with pytest.raises(ImportError, match="does not load") as error:
        library.load(tmp_path / "ops.so")
    error.match(REBUILD)


def test_import_does_not_start_the_runtime():
    # This call raises once the runtime has started.
    run_python(
        "-c",
        "import tf_sparse, tensorflow as tf; "
        "tf.config.threading.set_inter_op_parallelism_threads(3)",
    )


def test_self_check_passes_and_can_fail(monkeypatch, capsys):
    assert self_check.main() == 0
    assert f"TensorFlow {tf.__version__}" in capsys.readouterr().out
    monkeypatch.setattr(self_check, "back_ends", lambda: {"idle": lambda *_: None})
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out
