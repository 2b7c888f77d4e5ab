"""`fit` on parameter servers. parameter_server/test_trainer.py runs this as the chief."""

import contextlib
import os
from pathlib import Path

import collection_twins
import dynamic_twins
import exported
import fused_twins
import helpers
import keras
import moved_rows
import numpy as np
import own_twins
import pytest
import row_cases
import searched
import tensorflow as tf
import twins
import two_towers
from helpers import all_rows
from sampling import also_in_ci

import tf_sparse
from tf_sparse.distribute import ParameterServerTrainer

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")
BATCH = 6


def compiled(build, strategy):
    """Pushes are averaged, so the twin's loss is a mean."""
    model = build(strategy)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model.compile(model.optimizer, "mse", metrics=["mae"])
    return model


def test_two_towers_with_tied_outputs_and_ftrl(cluster):
    model, twin = two_towers.build("ftrl", cluster.strategy), two_towers.build("ftrl")

    def batch():
        return tf.data.Dataset.from_tensors(two_towers.data())

    ParameterServerTrainer(model, cluster.strategy).fit(batch, 1, 1, verbose=0)
    twin.fit(batch(), verbose=0, shuffle=False)
    twins.assert_alike(two_towers.tables(model), two_towers.tables(twin))


def test_joined_features_and_scores_match_separate_rows(cluster):
    """With no staleness allowed, the pushes follow one another as the twin's steps do."""
    model, twin = fused_twins.build(cluster.strategy), fused_twins.build(fused=False)
    batches = tf.data.Dataset.from_tensors(fused_twins.data()).repeat
    trainer = ParameterServerTrainer(model, cluster.strategy, max_staleness=0)
    trainer.fit(
        lambda _: tf.data.Dataset.from_tensors(fused_twins.data()).repeat(), 1, 4, verbose=0
    )
    twin.run_eagerly = True
    twin.fit(batches(4), verbose=0, shuffle=False)
    twins.assert_alike([model(fused_twins.data()[0])], [twin(fused_twins.data()[0])])


@pytest.mark.parametrize(
    "rules", [{}, *also_in_ci({"max_staleness": 0}, {"grads_to_wait": 2})], ids=str
)
def test_tables_with_their_own_optimizers(cluster, rules):
    """Each `fit` is one update. Pushes that wait for each other have the same batch."""
    model = own_twins.build(lambda: tf_sparse.SparseAdam(0.1), cluster.strategy)
    trainer, pushes = (
        ParameterServerTrainer(model, cluster.strategy, **rules),
        rules.get("grads_to_wait", 1),
    )
    for batch in zip(*own_twins.batches(2), strict=True):
        trainer.fit(
            lambda _, batch=batch: tf.data.Dataset.from_tensors(batch), 1, pushes, verbose=0
        )
    own_twins.assert_alike(own_twins.outcome(model), own_twins.twin(2))


def test_retrieval_on_the_chief_and_on_a_worker(cluster):
    layer = searched.tables(cluster.strategy)
    searched.assert_right({0: searched.answers(layer, 0)})
    coordinator = tf.distribute.coordinator.ClusterCoordinator(cluster.strategy)
    searched.assert_right(
        {2: coordinator.schedule(tf.function(lambda: searched.answers(layer, 2))).fetch()}
    )
    counts = np.arange(searched.ROWS) == 7
    draw = tf.function(lambda: layer.sample("rows", 2, 1, counts=counts)[0])
    assert coordinator.schedule(draw).fetch().tolist() == [7, 7]


@pytest.mark.parametrize("grads_to_wait", [1, *also_in_ci(2)])
def test_a_negative_expires_and_strings_are_kept(cluster, grads_to_wait):
    model = searched.recommender(cluster.strategy)
    model.items.set_rows(["dead"], np.ones((1, searched.WIDTH)))
    trainer = ParameterServerTrainer(model, cluster.strategy, grads_to_wait=grads_to_wait)
    trainer.fit(lambda _: searched.visits().take(1).repeat(), 1, 8, verbose=0)
    (users, items), stats, moved = searched.held_after_training(model)
    assert users == sorted(searched.WORDS[:6]) and items == sorted(searched.WORDS[10:13])
    assert stats["expired"] == 1 and moved > 1e-3


@pytest.mark.parametrize(
    ("build", "data"),
    [
        (lambda strategy: twins.build("adam", strategy), twins.data()),
        pytest.param(
            lambda strategy: collection_twins.build("adam", strategy),
            collection_twins.data(),
            marks=pytest.mark.only_in_ci,
        ),
    ],
    ids=["layers", "collection"],
)
def test_synchronous_fit_matches_its_twin(cluster, tmp_path, monkeypatch, build, data):
    """Which worker takes which step is chance, so each step logs the number of its batch."""
    model, twin = compiled(build, cluster.strategy), compiled(build, None)
    train_step = model.train_step
    model.train_step = lambda batch: {**train_step(batch[:2]), "batch": batch[2][0]}

    def dataset_fn(ctx=None):
        numbered = *data, np.arange(len(data[1])) // BATCH
        batches = tf.data.Dataset.from_tensor_slices(numbered).batch(BATCH, drop_remainder=True)
        return batches.shard(ctx.num_input_pipelines, ctx.input_pipeline_id)

    order = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: order.append(logs["batch"])
    )
    trainer = ParameterServerTrainer(model, cluster.strategy, grads_to_wait=2)
    history = trainer.fit(dataset_fn, 2, 7, [note], verbose=0).history
    assert (trainer.version, history["rejected"], history["staleness"]) == (7, [0, 0], [0, 0])
    assert len(set(order)) > 3, "one worker did everything"

    rows = (BATCH * np.array(order, int)[:, None] + np.arange(BATCH)).ravel()
    seen = keras.tree.map_structure(lambda column: column[rows], data)
    twin.run_eagerly = True  # its few steps take less time than tracing would
    twin.fit(*seen, 2 * BATCH, shuffle=False, verbose=0)
    expected = twin(data[0])
    twins.assert_alike([model(data[0])], [expected])

    # The checkpoint has the same weights and state, and the export needs no server.
    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    moved = compiled(build, None)
    tf_sparse.load_checkpoint(moved, tmp_path / "checkpoint")
    twins.assert_alike(moved.get_weights(), twin.get_weights())
    twins.assert_alike(*([v.numpy() for v in m.optimizer.variables] for m in (moved, twin)))
    monkeypatch.chdir(tmp_path)
    tf_sparse.export(model, "export")
    assert b"/job:" not in Path("export/saved_model.pb").read_bytes()
    twins.assert_plain_export(tmp_path / "export", data[0], expected)


@pytest.mark.parametrize("grads_to_wait", [2, *also_in_ci(1)])
def test_dynamic_tables_match_their_twin(cluster, tmp_path, grads_to_wait):
    """Each worker has the same batch, and a push from another version is rejected."""

    def optimizer():
        return tf_sparse.SparseAdam(0.02, clipnorm=0.5, duplicates="mean")

    model = dynamic_twins.build(optimizer, cluster.strategy, loss="mse")
    rules = {"grads_to_wait": 2} if grads_to_wait == 2 else {"max_staleness": 0}
    trainer, batch = ParameterServerTrainer(model, cluster.strategy, **rules), dynamic_twins.data()
    trainer.fit(lambda _: tf.data.Dataset.from_tensors(batch).repeat(), 1, 6, verbose=0)
    twin = dynamic_twins.twin(optimizer, loss="mse")
    ids, labels = (np.tile(part, (grads_to_wait, 1)) for part in dynamic_twins.data(dynamic=False))
    twin.run_eagerly = True
    twin.fit(ids, labels, len(ids), 6 // grads_to_wait, verbose=0)
    twins.assert_alike(dynamic_twins.outcome(model), dynamic_twins.outcome(twin, False), 1e-6)

    tf_sparse.save_checkpoint(model, tmp_path / "checkpoint")
    helpers.assert_read_alike(tmp_path / "checkpoint", model)
    assert tf_sparse.read_checkpoint(tmp_path / "checkpoint").step == trainer.version
    for strategy in (None, cluster.strategy):
        moved = dynamic_twins.build(optimizer, strategy, num_shards=3)
        tf_sparse.load_checkpoint(moved, tmp_path / "checkpoint")
        np.testing.assert_equal(dynamic_twins.contents(moved), dynamic_twins.contents(model))
    tf_sparse.export(model, tmp_path / "export")
    keys = dynamic_twins.data()[0]
    twins.assert_plain_export(tmp_path / "export", keys, model(keys))


def test_changes_ship_from_the_servers(cluster, tmp_path):
    model = exported.changing(cluster.strategy)
    trainer = ParameterServerTrainer(model, cluster.strategy)

    def train(_, day):
        batch = exported.examples(day)
        trainer.fit(lambda _: tf.data.Dataset.from_tensors(batch).repeat(), 1, 2, verbose=0)

    exported.ship_for_two_days(model, tmp_path, train)
    exported.assert_shipped(tmp_path)


def test_a_push_counts_keys_only_if_it_is_applied(cluster):
    with cluster.strategy.scope():
        layer = tf_sparse.DynamicEmbedding(8, 1, "zeros", min_count=2)
        model = keras.Sequential([keras.Input((), dtype="int64"), layer])
        model.compile(tf_sparse.SparseSGD(1.0))
    trainer = ParameterServerTrainer(model, cluster.strategy, max_staleness=0)

    def push(keys, version):
        return trainer.push([None, helpers.slices(keys, np.ones((len(keys), 1)))], version)[0]

    assert push([-1, 5, 5, 7], 0) and not push([7, 9, 9], 0) and push([-1], 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="capacity"):
        push(list(range(20)), 2)
    assert (layer.keys().tolist(), layer.stats()["waiting"]) == ([-1, 5], 1)
    assert not layer.get_rows([-1, 5]).any()  # the update that admits a key gives it no step
    assert push([-1, 5, 5], 2)
    assert layer.get_rows([-1, 5, 7])[:, 0].tolist() == [-1, -2, 0]
    for version in range(3, 13):
        assert push([version * 100] * 2, version)
    assert layer.stats()["evicted"] >= 4


class Examples(keras.metrics.Sum):
    def update_state(self, labels, predicted, sample_weight=None):
        super().update_state(tf.ones_like(labels))


def counting_model(strategy, **options):
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = helpers.small_model()
        model.compile(
            tf_sparse.SparseAdagrad(0.1), "mse", metrics=[Examples("examples")], **options
        )
    return model


def batches():
    return tf.data.Dataset.from_tensor_slices(helpers.examples()).batch(8)


@pytest.mark.parametrize("run", [7, *also_in_ci(1)])
def test_logs_count_each_batch_once_though_some_are_recomputed(cluster, capsys, run):
    model = counting_model(cluster.strategy, steps_per_execution=run)
    trainer = ParameterServerTrainer(model, cluster.strategy, max_staleness=0)
    history = trainer.fit(batches, 2, 60, validation_data=batches, verbose=1).history
    assert history["examples"] == [480, 480] and history["val_examples"] == [40, 40]
    assert sum(history["rejected"]) > 0 and history["staleness"] == [0, 0]
    assert history["val_loss"][1] < history["val_loss"][0] < history["loss"][0]
    assert trainer.version == 120
    assert f" {run}/60" in capsys.readouterr().out


def test_evaluate_and_loading(cluster, tmp_path):
    alone, model = counting_model(None), counting_model(cluster.strategy)
    helpers.fit(alone)
    tf_sparse.save_checkpoint(alone, tmp_path)
    tf_sparse.load_checkpoint(model, tmp_path)
    trainer = ParameterServerTrainer(model, cluster.strategy)
    assert trainer.version == 10
    expected = alone.evaluate(batches(), verbose=0)
    for data in (batches, batches(), helpers.examples()):
        np.testing.assert_allclose(trainer.evaluate(data), expected, rtol=1e-6)
    assert model.get_metrics_result()["examples"] == 40
    assert trainer.evaluate(batches, 1, return_dict=True)["examples"] == 8
    with pytest.raises(tf.errors.InvalidArgumentError, match="never ends"):
        trainer.evaluate(lambda: batches().repeat())
    for action in (trainer.evaluate, lambda data: trainer.fit(data, 1, 1)):
        with pytest.raises(ValueError, match="is empty"):
            action(lambda: batches().take(0))


def test_rows_and_model_checkpoint(cluster, tmp_path):
    with cluster.strategy.scope():
        model = row_cases.model_with("sharded", tf_sparse.SparseAdagrad(0.1))
    trainer = ParameterServerTrainer(model, cluster.strategy)
    keeper = tf_sparse.callbacks.ModelCheckpoint(tmp_path, "loss", max_to_keep=1)
    trainer.fit(batches, 2, 5, [keeper], verbose=0)
    twin = row_cases.model_with("sharded", tf_sparse.SparseAdagrad(0.1))
    tf_sparse.load_checkpoint(twin, keeper.latest)
    assert int(twin.optimizer.iterations) == 10
    twins.assert_alike(*(row_cases.exercise(one, train=lambda _: None) for one in (model, twin)), 0)
    twins.assert_alike(*([all_rows(m.optimizer.variables[2])] for m in (model, twin)), 0)


def test_row_files(cluster, tmp_path):
    with cluster.strategy.scope():
        layer = moved_rows.collection()
    moved_rows.write_files(tmp_path)
    moved_rows.move(layer, tmp_path)
    moved_rows.assert_moved(tmp_path)


def test_a_custom_steps_own_logs_and_a_list_of_inputs(cluster):
    with cluster.strategy.scope():
        inputs = [keras.Input((1,)) for _ in range(2)]
        model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Add()(inputs)))
        model.compile(tf_sparse.SparseSGD(), "mse")
    model.test_step = lambda batch: {"loss": tf.reduce_sum(batch[0][1]), "other": 7.0}
    data = [np.ones((5, 1)), np.full((5, 1), 3.0)], np.ones((5, 1))
    assert ParameterServerTrainer(model, cluster.strategy).evaluate(data) == [15, 7]


def test_a_bad_id_ends_fit_and_a_callback_may(cluster):
    model = counting_model(cluster.strategy)
    trainer = ParameterServerTrainer(model, cluster.strategy)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"table: id 1\d\d "):
        trainer.fit(lambda: batches().map(lambda ids, y: (ids + 100, y)), 1, 20, verbose=0)
    assert trainer.version == 0

    def stop(batch, logs):
        model.stop_training = batch == 30

    stopping = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
    history = trainer.fit(batches, 3, 500, [stopping], verbose=0).history
    assert 30 < trainer.version < 50 and history["examples"] == [8 * trainer.version]
    assert history["staleness"][0] > 0


@pytest.mark.parametrize("grads_to_wait", [1, *also_in_ci(2)])
def test_a_killed_worker_is_replaced(cluster, grads_to_wait):
    model = counting_model(cluster.strategy)
    trainer = ParameterServerTrainer(model, cluster.strategy, grads_to_wait)

    def strike(batch, logs):
        if batch == 10:
            cluster.kill("worker", grads_to_wait - 1)
        if batch == 40:
            cluster.serve("worker", grads_to_wait - 1)

    striking = keras.callbacks.LambdaCallback(on_train_batch_end=strike)
    assert trainer.fit(batches, 1, 80, [striking], verbose=0).history["examples"] == [640]
    assert 80 // grads_to_wait <= trainer.version <= 81 // grads_to_wait

    # Staleness shows that two workers are at it again.
    trainer = ParameterServerTrainer(model, cluster.strategy)
    assert any(trainer.fit(batches, 1, 50, verbose=0).history["staleness"][0] for _ in range(200))


def backed_up(cluster, *callbacks):
    model = counting_model(cluster.strategy)
    trainer = ParameterServerTrainer(model, cluster.strategy)
    backup = tf_sparse.callbacks.BackupAndRestore(Path(os.environ["FOLDER"], "backup"))
    return trainer.fit(batches, 3, 30, [backup, *callbacks], verbose=0), trainer


def test_a_killed_server_is_named(cluster):
    """It must be the last to use this cluster."""
    epochs = []

    def strike(batch, logs):
        if (len(epochs), batch) == (2, 5):
            cluster.kill("ps", 1)

    striking = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epochs.append(epoch), on_train_batch_end=strike
    )
    with pytest.raises(tf.errors.UnavailableError, match=r"Lost the parameter server .*task:1"):
        backed_up(cluster, striking)


def test_restarted_job_resumes(cluster):
    history, trainer = backed_up(cluster)
    assert (history.epoch, trainer.version) == ([1, 2], 90)
