"""Runs tests in processes that see the two stand-in GPUs of cc/tests/stand_in/device.cc."""

import os

import pytest
import stand_in
from gpu_core import ROOT
from helpers import run_python


@pytest.fixture(scope="module")
def run():
    library = stand_in.build()

    def run(files, chosen):
        paths = (ROOT / "tests" / file for file in files)
        environment = {**os.environ, "STAND_IN_GPU": str(library)}
        options = ["-q", "-p", "no:cacheprovider", "-k", chosen]
        run_python("-m", "pytest", *options, *paths, env=environment, cwd=ROOT, fresh=False)

    return run


@pytest.mark.only_in_ci
def test_the_kernels_keep_the_contract_of_the_ops(run):
    run(["ops/test_contract.py"], "GPU and not portable and not xla")


def test_the_kernels_pass_the_ops_own_tests(run):
    others = ["portable", "xla", "stock", "thread_count", "float64", "shape_function"]
    others += ["no_variable"]  # whose resource cannot be on a GPU
    files = ["ops/test_kernels.py", "ops/test_merge.py", "step/test_pooling.py"]
    run(files, f"not ({' or '.join(others)})")


def test_models(run):
    run(sorted(ROOT.glob("tests/programs/*on_stand_in.py"), reverse=True), "")
