"""`python -m benchmarks.gpu`, as far as it can be run without a card."""

import os
import re
import shutil
import subprocess
import sys
import time

import cuda
import pytest
from gpu_core import PINNED_MEMORY, ROOT, compile_all

from benchmarks.gpu import plan
from benchmarks.gpu.part import FAILED, NOT_RUN, PASSED, Part, Settings
from benchmarks.gpu.runner import Runner, Stage

# The budget is no part of these tests, and a busy machine must not use it up.
ON_STAND_IN = "--stand-in", "--brief", "--rounds=1", "--minutes=120"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The runs share it, so that each compiles only what differs."""
    return tmp_path_factory.mktemp("gpu")


def command(folder, *arguments, root=ROOT, **variables):
    """Returns the exit status, the report, and each part's results by check."""
    path = folder / "report.md"
    path.unlink(missing_ok=True)
    program = [sys.executable, "-m", "benchmarks.gpu", f"--folder={folder}", f"--report={path}"]
    environment = {**os.environ, "PYTHONPATH": "", **variables}
    status = subprocess.run([*program, *arguments], cwd=root, env=environment).returncode
    report, row = path.read_text(), rf"(?m)^\| (.*?) \| ({PASSED}|{FAILED}|{NOT_RUN}) \|"
    sections = (section.split("\n", 1) for section in report.split("\n## ")[1:])
    return status, report, {name: dict(re.findall(row, text)) for name, text in sections}


def having(status, parts):
    return {name for name, results in parts.items() if status in results.values()}


@pytest.mark.only_in_ci
def test_it_runs_to_its_end_on_the_stand_in(folder):
    status, report, parts = command(folder, *ON_STAND_IN)
    assert status == 0 and not having(FAILED, parts), report
    need_a_card = {"memcheck", "synccheck", "tables-xla", "options-xla", "profile"}
    need_a_card |= {"large-table", "large-bags"}
    assert having(NOT_RUN, parts) - {"torch-times"} == need_a_card, report
    assert having(PASSED, parts) == set(plan.PARTS) - having(NOT_RUN, parts)
    assert "the timings mean nothing" in report and "step, published" in parts["kernel-times"]
    assert "stock Keras / tf_sparse" in report


@pytest.mark.only_in_ci
def test_a_broken_kernel_fails_it_and_later_parts_still_run(folder, tmp_path):
    """The copy has no tf_sparse, and importing TensorFlow or Keras there is an error."""
    for name in ("benchmarks", "build_support", "cc"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("tensorflow", "keras"):
        (tmp_path / f"build_support/{name}.py").write_text(f"raise ImportError('no {name}')")
    kernel = tmp_path / "cc/gpu/score.cu"
    right, wrong = "sum += left.at[k] * right.at[k]", "sum += left.at[k] + right.at[k]"
    assert kernel.read_text().count(right) == 1
    kernel.write_text(kernel.read_text().replace(right, wrong))
    chosen = "--parts", "kernels", "tables", "large-kernels", "kernel-times"
    status, report, parts = command(
        folder, *ON_STAND_IN, *chosen, root=tmp_path, PYTHONPATH=str(tmp_path / "build_support")
    )
    assert status == 1 and "A check failed." in report
    assert having(FAILED, parts) == {"kernels", "large-kernels"}
    assert parts["kernels"]["PoolsAndScoresInEveryFormat"] == FAILED and "lookup_test.cc" in report
    assert parts["kernels"]["WritesRowsOfEveryElementSize"] == PASSED
    assert [parts["large-kernels"][name] for name in ("scoring", "update")] == [FAILED, PASSED]
    assert set(parts["kernel-times"].values()) == {PASSED}
    assert having(NOT_RUN, parts) == {"tensorflow", "tables"} and "cannot be imported" in report


def test_without_a_card_it_says_so(tmp_path):
    status, report, parts = command(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert status == 2 and "Nothing was checked. No CUDA card was found" in report
    assert having(PASSED, parts) == {"machine"} and len(parts) == len(plan.PARTS)


@pytest.mark.only_in_ci
def test_what_only_a_card_runs_compiles(tmp_path):
    try:
        nvcc = cuda.find().nvcc
    except cuda.NoCudaError as error:
        pytest.skip(str(error))
    objects = compile_all([PINNED_MEMORY, "benchmarks/gpu/card.cu"], tmp_path, nvcc=nvcc)
    called = subprocess.check_output(["nm", "--undefined-only", *objects], text=True)
    assert "cudaMallocHost" in called and "cudaMallocManaged" not in called


TROUBLE = """
import os, subprocess, sys, time

def hang():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("started", child.pid)
    child.wait()

def checks(settings):
    return {"crash": os.abort, "hang": hang, "raise": lambda: 1 / 0, "last": lambda: None}

def endless(settings):
    return {"first": hang, "second": lambda: None}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "trouble.py").write_text(TROUBLE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def run(function, patience, seconds):
        results = {}
        settings = Settings(str(tmp_path), True, False, 1, None, patience)
        runner = Runner(settings, lambda _, result: results.update({result.check: result}))
        runner.run([Stage(1, [Part("trouble", function, "")])], time.monotonic() + seconds)
        return results

    return run


@pytest.mark.only_in_ci
def test_a_part_goes_on_after_a_crash_a_hang_and_an_error(run):
    results = run("trouble.checks", patience=5, seconds=600)
    assert [result.status for result in results.values()] == [FAILED, FAILED, FAILED, PASSED]
    assert "crashed" in results["crash"].text and "ZeroDivisionError" in results["raise"].text
    child = re.search(r"(?s)It hung.*started (\d+)", results["hang"].text)[1]
    state = subprocess.run(["cat", f"/proc/{child}/status"], capture_output=True, text=True).stdout
    assert not state or "zombie" in state


@pytest.mark.only_in_ci
def test_what_does_not_fit_the_budget_is_not_run(run):
    results = run("trouble.endless", patience=600, seconds=2)
    assert results and all(r.status == NOT_RUN and "not fit" in r.text for r in results.values())
