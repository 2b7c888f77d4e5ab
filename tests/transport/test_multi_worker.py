"""Real processes on 127.0.0.1. Starting them is slow, so each cluster does several things."""

import re
import shutil
import time
from pathlib import Path

import clusters
import collection_twins
import compositions
import compressed
import dynamic_twins
import exported
import fused_twins
import keras
import numpy as np
import own_twins
import pytest
import row_cases
import twins
import two_towers
from clusters import LIMIT, results
from helpers import (
    assert_read_alike,
    fit,
    mirrored,
    run_python,
    small_model,
    whole_weights,
    write_ratings,
)
from sampling import EVERY_CASE, also_in_ci
from twins import trained_twin, twin

import tf_sparse

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@pytest.mark.parametrize(
    ("count", "setup", "chief", "cases"),
    [
        (2, "subclass", True, twins.CASES if EVERY_CASE else ["adagrad"]),
        pytest.param(3, "plain", False, ["adam"], marks=pytest.mark.only_in_ci),
        (2, "two_devices", False, ["sgd"]),
    ],
    ids=["chief and worker", "three workers", "two devices each"],
)
def test_fit_matches_its_twin(tmp_path, count, setup, chief, cases):
    tables = also_in_ci("many_tables:adam") if setup == "two_devices" else []
    workers = results(tmp_path, count, setup, *(f"train:{c}" for c in cases), *tables, chief=chief)
    for scenario in tables:
        twins.assert_alike(workers[0][scenario], collection_twins.separate("adam", 2))
        twins.assert_alike(workers[1][scenario], workers[0][scenario], 0)
    for case in cases:
        outcomes, held, losses = zip(*(worker[f"train:{case}"] for worker in workers), strict=True)
        twins.assert_alike(outcomes[0], twin(case))
        for outcome in outcomes[1:]:
            twins.assert_alike(outcome, outcomes[0], 0)
        assert sum(held) == twins.ROWS and max(held) < twins.ROWS
        assert len(set(losses)) == 1
        model, replicas = trained_twin(case), count * (2 if setup == "two_devices" else 1)
        repeats = twins.penalty(model, case, replicas) - twins.penalty(model, case, 1)
        assert losses[0] == pytest.approx(twins.evaluated(model, case) + repeats, rel=1e-5)


@pytest.mark.parametrize(
    ("count", "setup", "replicas", "share"),
    [(2, "plain", 2, 0), (3, "plain", 3, 1), (2, "two_devices", 4, 2)],
)
def test_compression(tmp_path, count, setup, replicas, share):
    """The three clusters share out the scenarios, except in CI, where each runs them all."""

    def chosen(*values):
        return values if EVERY_CASE else values[share::3]

    before = compressed.Run(mirrored(2), compressed.MODES["top"])
    before.step(lambda replica: compressed.gradients(replica, 3))
    tf_sparse.save_checkpoint(before.model, tmp_path / "residuals")

    modes, poisoned = chosen(*compressed.MODES), chosen("top", "threshold")
    dtypes = chosen("float16", "bfloat16")
    scenarios = [f"compression:{mode}" for mode in modes]
    others = [*(f"poisoned:{mode}" for mode in poisoned), *(f"wire:{dtype}" for dtype in dtypes)]
    workers = results(tmp_path, count, setup, *scenarios, *others, "residuals:")
    for mode, scenario in zip(modes, scenarios, strict=True):
        compressed.assert_as_expected(mode, [worker[scenario] for worker in workers], replicas)
    for worker in workers:
        for mode in poisoned:
            compressed.assert_poison_is_seen_and_not_kept(worker[f"poisoned:{mode}"])
        for dtype in dtypes:
            compressed.assert_rounded(worker[f"wire:{dtype}"], dtype, replicas)
        np.testing.assert_equal(*worker["residuals:"])

    # From two replicas to these and on to one, nothing is lost.
    after = compressed.Run(None, compressed.MODES["top"])
    tf_sparse.load_checkpoint(after.model, tmp_path / "residuals")
    steps = [(0, 3), (1, 3), *((replica, 4) for replica in range(replicas))]
    total = sum(compressed.gradients(*step)[0] for step in steps)
    assert np.any(after.residuals()[0][0])
    twins.assert_alike([after.arrived()[0][0] + after.residuals()[0][0]], [total])


def test_tensorflows_own_class(tmp_path):
    expected = twins.custom_loop("adam", None)
    for worker in results(tmp_path, 2, "tensorflow", "custom_loop:adam", "fit_error:adam"):
        twins.assert_alike(worker["custom_loop:adam"], expected)
        assert "Use tf_sparse.distribute.MultiWorkerMirroredStrategy" in worker["fit_error:adam"]


def test_inf_and_a_bad_id_on_one_worker_reach_all(tmp_path):
    for worker in results(tmp_path, 2, "plain", "faults:sgd"):
        error, before, after, scale = worker["faults:sgd"]
        assert re.search(r"(?s)^InvalidArgumentError.*main: id 99 .*On worker 1", error)
        twins.assert_alike(after, before, 0)
        assert scale == 2**14


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    scenarios = [
        "collectives:adagrad",
        "in_float64:",
        "unevenly:",
        "for_another_table:",
        "towers:ftrl",
        "fused:",
        *also_in_ci("own_optimizers:stock", "own_optimizers:skipping"),
    ]
    return results(tmp_path_factory.mktemp("routes"), 2, "plain", *scenarios)


@pytest.mark.only_in_ci
@pytest.mark.parametrize(
    ("kind", "head"), [("stock", keras.optimizers.Adam), ("skipping", tf_sparse.SparseAdam)]
)
def test_tables_with_their_own_optimizers_train_and_resume_in_one_process(routes, kind, head):
    for worker in routes:
        outcome, checkpoint = worker[f"own_optimizers:{kind}"]
        own_twins.assert_alike(outcome, own_twins.twin(2))
    tf_sparse.load_checkpoint(model := own_twins.build(head), checkpoint)
    own_twins.loop(model, model.optimizer, 1, 2)
    own_twins.assert_alike(own_twins.outcome(model), own_twins.twin())


def test_a_collections_step_makes_six_collectives(routes):
    """It has three stacks, of two widths, and replicated tables."""
    expected = ["CollectiveAllToAllV2"] * 5 + ["CollectiveReduceV2"]
    assert [worker["collectives:adagrad"] for worker in routes] == [expected] * 2


def test_gradients_in_float64_accumulated_and_for_another_table(routes):
    fit(wide := small_model(tf_sparse.SparseSGD(0.1), dtype="float64"))
    fit(accumulated := small_model(tf_sparse.SparseSGD(0.1, gradient_accumulation_steps=2)))
    for worker in routes:
        twins.assert_alike(worker["in_float64:"], whole_weights(wide))
        twins.assert_alike(worker["unevenly:"], whole_weights(accumulated))
        assert worker["for_another_table:"] == [0, -2, 0, 0, -4, 0]


def test_joined_features_and_scores_match_separate_rows(routes):
    for worker in routes:
        twins.assert_alike(worker["fused:"], fused_twins.twin())


def test_two_towers_with_tied_outputs_and_ftrl(routes):
    expected = two_towers.tables(two_towers.fit(two_towers.build("ftrl")))
    for worker in routes:
        twins.assert_alike(worker["towers:ftrl"], expected)


@pytest.mark.parametrize("count", [3, *also_in_ci(2)])
def test_steps_per_execution(tmp_path, count):
    """Three does not divide the four batches, of which the last leaves a worker idle."""
    for worker in results(tmp_path, count, "plain", "steps_per_execution:adam"):
        weights, loss = worker["steps_per_execution:adam"]
        twins.assert_alike(weights, twin("adam"))
        assert loss == pytest.approx(twins.evaluated(trained_twin("adam"), "adam"), rel=1e-5)


COMPOSED = ["weighted", *also_in_ci("regularized")]


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    scenarios = ["differing:", "replicated_start:", "concurrent:", "idle_after_a_failed_step:"]
    scenarios += ["unequal:4,2", "unequal:0,3", *(f"composed:{kind}" for kind in COMPOSED)]
    scenarios += ["rows:sharded", "rows:replicated", "keeps_checkpoints:", "terminated:"]
    folder = tmp_path_factory.mktemp("two_workers")
    return [
        {**worker, "folder": folder}
        for worker in results(folder, 2, "plain", *scenarios, chief=True, fresh=True)
    ]


def test_workers_whose_tables_differ_all_raise(two_workers):
    for worker in two_workers:
        *errors, last = worker["differing:"]
        assert all(error.startswith("ValueError: The workers' tables differ") for error in errors)
        assert re.search("Worker 0 has .* of 40 x 2 .* worker 1 has .* of 48 x 2 ", errors[0])
        assert last == "no error"


def test_copies_start_alike_from_any_initializer(two_workers):
    first, second = (worker["replicated_start:"] for worker in two_workers)
    assert len(np.unique(first)) == 10
    np.testing.assert_array_equal(first, second)


def test_concurrent_lookups_are_refused_and_the_cluster_goes_on(two_workers):
    for (parallel, mapped), rows in (worker["concurrent:"] for worker in two_workers):
        assert "`num_parallel_calls`. Leave that out" in parallel
        assert "cannot be looked up inside tf.vectorized_map" in mapped
        np.testing.assert_array_equal(rows, compositions.START[compositions.IDS])


def test_a_failed_step_does_not_set_the_watchdog_off(two_workers):
    for error, rows in (worker["idle_after_a_failed_step:"] for worker in two_workers):
        assert "id 10 " in error
        np.testing.assert_array_equal(rows, compositions.START[compositions.IDS])


@pytest.mark.parametrize("lengths", [(4, 2), (0, 3)])
def test_every_batch_of_unequal_datasets_is_trained_on(two_workers, lengths):
    ids = [*range(2 * lengths[0]), *range(1, 2 * lengths[1] + 1)]
    for table, losses in (worker["unequal:{},{}".format(*lengths)] for worker in two_workers):
        np.testing.assert_array_equal(
            (compositions.START - table)[:, 0], 2 * np.bincount(ids, minlength=10)
        )
        assert np.all(np.isfinite(losses))


@pytest.mark.parametrize("kind", COMPOSED)
def test_lookups_in_a_loop_and_a_branch(two_workers, kind):
    for worker in two_workers:
        np.testing.assert_equal(
            worker[f"composed:{kind}"], compositions.expected(kind, "cond in a loop")
        )


@pytest.mark.parametrize("kind", ["sharded", "replicated"])
def test_rows_match_the_twins(two_workers, kind):
    for found, error in (worker[f"rows:{kind}"] for worker in two_workers):
        twins.assert_alike(found, row_cases.exercise(row_cases.model_with(kind)))
        assert "every worker must pass the same" in error


def test_model_checkpoint_works_and_the_stock_one_fails_at_once(two_workers):
    for (error, steps), latest in (worker["keeps_checkpoints:"] for worker in two_workers):
        assert "Use tf_sparse.callbacks.ModelCheckpoint" in error and steps == 0
        assert latest.endswith("checkpoint-000003")
    model = twins.build("sgd")
    tf_sparse.load_checkpoint(model, latest)
    twins.assert_alike(twins.outcome(model, "sgd"), twin("sgd"))


def test_sigterm_to_one_worker_makes_all_save_at_one_step_and_exit(two_workers):
    model = small_model(tf_sparse.SparseSGD())
    tf_sparse.load_checkpoint(model, two_workers[0]["folder"] / "terminated")
    for status, steps, table in (worker["terminated:"] for worker in two_workers):
        assert status == 143 and 5 < steps == int(model.optimizer.iterations)
        np.testing.assert_array_equal(model.get_layer("table").get_table(), table)


def test_files(tmp_path):
    case = "adagrad"
    model = twins.build(case)
    initial = model.get_layer("main").get_table()
    twins.fit(model, case, 1)
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    model.save_weights(tmp_path / "whole.weights.h5")
    whole = model.get_layer("main").get_table()
    shutil.copytree(tmp_path / "checkpoint", tmp_path / "damaged")
    (lost,) = (tmp_path / "damaged").glob("*/model1-0-0.index")  # the row that only worker 0 needs
    lost.unlink()

    tables = collection_twins.build(case)
    collection_twins.fit(tables, 1)
    tf_sparse.save_checkpoint(tables, tmp_path / "tables")

    for worker in results(tmp_path, 2, "plain", f"files:{case}", f"many_tables_in_files:{case}"):
        error = worker[f"many_tables_in_files:{case}"]
        assert re.search(r"(?s)^InvalidArgumentError.*Feature tags: id 99 .*On worker 1", error)
        found = worker[f"files:{case}"]
        assert f"{lost} is missing" in found["damaged"]
        np.testing.assert_array_equal(found["after damaged"], initial)
        remedies = [
            re.search(r"Call tf_sparse\.(\w+) on every", text) for text in found["refusals"]
        ]
        assert [r and r[1] for r in remedies] == ["save_checkpoint"] * 3 + ["export"] * 2, found[
            "refusals"
        ]
        assert "shared file system" in found["unshared"]
        twins.assert_alike([found["loaded"], found["doubled"]], [whole, whole * 2], 0)

    tf_sparse.load_checkpoint(tables, tmp_path / "tables")
    assert_read_alike(tmp_path / "tables", tables)
    outcome = collection_twins.outcome(tables)
    twins.assert_alike(outcome, collection_twins.separate(case, 2))
    twins.assert_plain_export(tmp_path / "tables_export", collection_twins.data()[0], outcome[-1])

    resumed = twins.build(case)
    tf_sparse.load_checkpoint(resumed, tmp_path / "checkpoint")
    twins.assert_plain_export(
        tmp_path / "export", twins.data(case)[0], twins.outcome(resumed, case)[-1]
    )
    twins.fit(resumed, case, 1)
    twins.assert_alike(twins.outcome(resumed, case), twin(case))


@pytest.mark.parametrize("fate", ["dies", *also_in_ci("hangs")])
def test_lost_worker_ends_the_job_and_the_restart_catches_up(tmp_path, fate):
    """The strategy's timeout is 10 s, and the test's own limit is only there to end a hang."""
    with clusters.workers(tmp_path, 2, "impatient", f"backed_up:{fate}") as (chief, _):
        deadline = time.monotonic() + LIMIT
        while (
            not (tmp_path / "struck").exists()
            and chief.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        assert (tmp_path / "struck").exists(), (tmp_path / "log").read_text()[-6000:]
        assert chief.wait(90) != 0
    if fate == "hangs":
        assert "Waited more than 10 s for the other workers" in (tmp_path / "log").read_text()
        return
    for worker in results(tmp_path, 2, "plain", "backed_up:lives"):
        outcome, epochs = worker["backed_up:lives"]
        assert epochs == [1, 2]
        twins.assert_alike(outcome, twin("adam"))
    assert not (tmp_path / "backup").exists()


def test_example(tmp_path):
    """In CI each worker is a new interpreter, as it is for a user."""
    clusters.require_a_network()
    script = Path(__file__).parents[2] / "examples/multi_worker.py"
    forked = [] if EVERY_CASE else ["-c", clusters.WITH_FORKED_TASKS]
    output = run_python(*forked, script, write_ratings(tmp_path), "--output", tmp_path)
    assert "2 replicas; this worker held 15 of 30 movies" in output
    assert float(re.search(r"Test RMSE: (\S+)", output)[1]) < 0.5
    assert (tmp_path / "serving/saved_model.pb").exists()


def test_dynamic_tables(tmp_path):
    lone = dynamic_twins.train_on(dynamic_twins.churning(num_shards=3), 0)
    tf_sparse.save_checkpoint(lone, tmp_path / "dynamic")
    optimizers = also_in_ci(*dynamic_twins.OPTIMIZERS)  # the other two scenarios train as well
    scenarios = [f"dynamic:{optimizer}" for optimizer in optimizers]
    workers = results(tmp_path, 2, "plain", *scenarios, "dynamic_files:", "ships:")
    for optimizer, scenario in zip(optimizers, scenarios, strict=True):
        twins.assert_alike(workers[0][scenario], dynamic_twins.trained_twin(optimizer), 1e-6)
        twins.assert_alike(workers[1][scenario], workers[0][scenario], 0)

    twin, moved = dynamic_twins.churning(num_shards=2), dynamic_twins.churning()
    dynamic_twins.train_on(dynamic_twins.train_on(twin, 0), 1)
    tf_sparse.load_checkpoint(moved, tmp_path / "dynamic")
    assert_read_alike(tmp_path / "dynamic", moved)
    keys, rows, stats = dynamic_twins.contents(twin)
    for found, errors in (worker["dynamic_files:"] for worker in workers):
        np.testing.assert_equal(found, dynamic_twins.contents(moved))
        assert found[2] == stats
        twins.assert_alike(found[0] + found[1], keys + rows)
        for error, remedy in zip(errors, ["capacity", "capacity", "save_checkpoint"], strict=True):
            assert remedy in error
    ids = dynamic_twins.stream(1)[0]
    twins.assert_plain_export(tmp_path / "dynamic_export", ids, twin(ids))
    exported.assert_shipped(tmp_path / "shipped")
