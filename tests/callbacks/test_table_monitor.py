"""tests/support/monitored.py has the dictionary, and programs/chief_safety.py the servers."""

import gc
import json
import math
import sys

import clusters
import keras
import monitored
import numpy as np
import pytest
from helpers import mirrored
from monitored import build, dataset, events_in
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.projector import projector_plugin
from werkzeug.test import Client

import tf_sparse
from tf_sparse.callbacks import TableMonitor, health

pytestmark = pytest.mark.filterwarnings("ignore:.* is full")


def check_with(strategy, folder, is_chief=True):
    model, layer = build(strategy)

    def fit(ids, monitor):
        return model.fit(dataset(ids), callbacks=[monitor], verbose=0, shuffle=False)

    copies = strategy.num_replicas_in_sync if strategy else 1
    return monitored.check_days(layer, fit, folder, copies=copies, is_chief=is_chief)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_figures_are_a_dictionarys(tmp_path, replicas):
    dictionary = check_with(mirrored(2) if replicas > 1 else None, tmp_path)
    assert dictionary.users.tallies["evicted"]


def on_a_worker(strategy, folder):
    worker = strategy.cluster_resolver.task_id
    check_with(strategy, folder / str(worker), is_chief=worker == 0)
    with strategy.scope():
        model = model_of(tf_sparse.DistEmbedding(9, 2, name="t"))
    with pytest.raises(ValueError, match="needs the same `every` and `projector`"):
        logs_of(model, [[1, 2]], TableMonitor(folder / "0/refused", projector=worker))
    logs_of(model, [[1, 2]], TableMonitor(None if worker else folder / "0/alone"))


def test_on_two_workers_only_the_chief_writes(tmp_path):
    clusters.on_workers(on_a_worker, arguments=[tmp_path])
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert events_in(tmp_path / "0/alone")[1]["t/distinct_ids"] == 2


def model_of(layer, optimizer=None, dtype="int64", **options):
    model = keras.Sequential([keras.Input((), dtype=dtype), layer, keras.layers.Dense(1)])
    model.compile(optimizer or tf_sparse.SparseSGD(), "mse", **options)
    return model


def logs_of(model, ids, monitor=None, **options):
    data = dataset(np.array(ids))
    callbacks = [monitor or TableMonitor()]
    return model.fit(data, callbacks=callbacks, verbose=0, shuffle=False, **options).history


def test_each_point_covers_the_batches_since_the_last_and_the_logs_the_epoch(tmp_path, monkeypatch):
    model = model_of(tf_sparse.DistEmbedding(9, 2, name="t"), steps_per_execution=2)
    ids = [[1, 1, 1]] * 4 + [[1, 2, 3]] * 2
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tensorboard", None)  # which writing does not need
        logs = logs_of(model, ids, TableMonitor(tmp_path, every=4), epochs=2)
    assert logs["t/distinct_ids"] == [10 / 6] * 2
    points = {step: figures["t/distinct_ids"] for step, figures in events_in(tmp_path).items()}
    assert points == {4: 1, 6: 3, 8: 1, 12: 2}


def test_tables_that_the_first_step_makes_are_counted_from_that_step():
    class Late(keras.Model):
        def build(self, shape):
            self.fixed = tf_sparse.DistEmbedding(9, 1, name="fixed")
            self.keyed = tf_sparse.DynamicEmbedding(9, 1, name="keyed")

        def call(self, ids):
            return self.fixed(ids) + self.keyed(ids)

    (model := Late()).compile(tf_sparse.SparseSGD(), "mse")
    logs = logs_of(model, [[1, 2, 3, 3], [1, 1, 1, 1]], validation_data=dataset(np.array([[8]])))
    assert logs["fixed/distinct_ids"] == logs["keyed/distinct_ids"] == [2]
    assert logs["keyed/unknown_share"] == [0.5]


def test_options_that_write_rows_again_or_in_parts_count_once():
    options = {"table_dtype": "bfloat16", "embeddings_constraint": keras.constraints.NonNeg()}
    layer = tf_sparse.DistEmbeddingCollection(
        {name: tf_sparse.Table(9, 2, **options) for name in ("decays", "stays")}, output="concat"
    )
    optimizer = tf_sparse.SparseAdam(
        weight_decay=0.1, use_ema=True, ema_overwrite_frequency=1, gradient_accumulation_steps=2
    )
    optimizer.exclude_from_weight_decay(var_names=["stays"])
    model = keras.Sequential([keras.Input((2,), dtype="int64"), layer, keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    logs = logs_of(model, [[[1, 5], [2, 5]], [[2, 5], [3, 5]]] * 2)
    assert (logs["decays/distinct_ids"], logs["stays/distinct_ids"]) == ([3], [1])


def test_what_no_update_has_shown_is_nan_in_the_logs_and_absent_from_the_events(tmp_path):
    layer = tf_sparse.DynamicEmbedding(9, 2, name="t", trainable=False)
    logs = logs_of(model_of(layer), [[1]], TableMonitor(tmp_path, projector=3))
    blank = {name for name, (value,) in logs.items() if math.isnan(value)}
    assert blank == {"t/unknown_share", "t/distinct_ids", "t/norm_mean", "t/norm_max"}
    assert set(events_in(tmp_path)[1]) == set(logs) - blank - {"loss"}
    assert monitored.projected(tmp_path) == {}


def test_a_table_that_cannot_be_counted_is_named_and_projects_its_first_ids(tmp_path):
    model = model_of(tf_sparse.DistEmbedding(9, 2, name="t"), keras.optimizers.SGD())
    with pytest.warns(UserWarning, match="cannot count the ids of 't', because a stock optimizer"):
        logs = logs_of(model, [[8]], TableMonitor(tmp_path, projector=2))
    assert math.isnan(logs["t/distinct_ids"][0]) and logs["t/bytes"] == [9 * 2 * 4]
    assert monitored.projected(tmp_path)["t"][0] == [["0", "0"], ["1", "0"]]


def test_a_skipped_step_is_counted_and_its_ids_are_not():
    optimizer = tf_sparse.LossScaleOptimizer(tf_sparse.SparseSGD(skip_non_finite=True), 1.0)
    model = model_of(tf_sparse.DistEmbedding(9, 2, name="t"), optimizer)
    ids, labels = np.array([1, 1, 2, 3]), np.array([1, 1, np.nan, 1])
    with pytest.warns(UserWarning, match="skipped a step"):
        logs = model.fit(
            ids, labels, 2, verbose=0, shuffle=False, callbacks=[TableMonitor()]
        ).history
    assert (logs["skipped_steps"], logs["t/distinct_ids"]) == ([1], [1])


def test_a_nan_row_shows_in_the_norms(tmp_path):
    layer = tf_sparse.DistEmbedding(3, 2, name="t", weights=[[[1, 1], [1, 1], [np.nan, 1]]])
    logs_of(model_of(layer), [[1]], TableMonitor(tmp_path))
    assert math.isnan(events_in(tmp_path)[1]["t/norm_max"])


@pytest.mark.parametrize("kind", [tf_sparse.DistEmbedding, tf_sparse.DynamicEmbedding])
def test_the_sample_is_bounded_and_from_all_over_the_table(kind):
    ids = np.arange(50_000)
    model = model_of(layer := kind(len(ids) + 2000, 1, "zeros", num_shards=3))
    layer.set_rows(ids, ids[:, None])
    (norms,) = health.norms_of(health.tables_in(model), tf_sparse.cluster.processes.Processes())
    assert 900 < len(norms) <= health.SAMPLED_ROWS
    assert np.histogram(norms, 10, (0, len(ids)))[0].min() > 60


def test_a_table_that_has_shrunk_still_has_a_sample():
    ids = np.arange(50_000)
    model = model_of(layer := tf_sparse.DynamicEmbedding(len(ids), 1, "ones", name="t"))
    layer.set_rows(ids, np.ones([len(ids), 1]))
    layer.reset_rows(np.delete(ids, 12_345))
    layer.trainable = False
    assert logs_of(model, [[1]])["t/norm_max"] == [1]


def test_tables_have_names_that_a_checkpoints_reader_takes(tmp_path):
    def tower(name):
        return keras.Sequential([tf_sparse.DistEmbedding(9, 1, name="ids")], name=name)

    ids, shared = keras.Input((), dtype="int64"), tf_sparse.DistEmbedding(9, 1, name="shared")
    around = keras.Sequential([shared])
    model = keras.Model(ids, [tower("user")(ids), tower("item")(ids), shared(ids), around(ids)])
    names = [table.name for table in health.tables_in(model)]
    tf_sparse.save_checkpoint(model, tmp_path)
    assert names == list(tf_sparse.read_checkpoint(tmp_path).tables) and len(names) == 3


def test_tensorboards_projector_serves_the_rows_with_their_strings(tmp_path):
    layer = tf_sparse.DynamicEmbedding(9, 3, keep_strings=True, name="words")
    words = [b"a\tb\n"] * 3 + ["é".encode()] * 2 + [b"\xff"] * 4 + [b"rare"]
    logs_of(
        model_of(layer, dtype="string"),
        np.array([words], object),
        TableMonitor(tmp_path, projector=3),
    )
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path))
    provider = data_provider.MultiplexerDataProvider(events.Reload(), str(tmp_path))
    context = base_plugin.TBContext(logdir=str(tmp_path), data_provider=provider)
    apps = projector_plugin.ProjectorPlugin(context).get_plugin_apps()

    def get(route):
        query = {"run": "tables", "name": layer.name}
        return Client(apps[route]).get(route, query_string=query).data

    assert json.loads(get("/runs")) == ["tables"]
    assert get("/metadata").decode() == "id\tcount\n\\xff\t4\na\\tb\\n\t3\né\t2\n"
    assert get("/tensor") == layer.get_rows([b"\xff", words[0], words[3]]).tobytes()


def test_counting_ends_with_the_fit():
    gc.collect()  # any monitor whose `fit` has raised
    model = model_of(layer := tf_sparse.DistEmbedding(9, 2))
    logs_of(model, [[1]], monitor := TableMonitor())
    model.fit(dataset(np.array([[2]])), verbose=0, shuffle=False)
    assert layer.weights[0].storage.span(0).usage(0).updates == 1 and monitor.model is model


@pytest.mark.parametrize("write_graph", [True, False])
def test_keras_projector_says_what_to_use(tmp_path, write_graph):
    board = keras.callbacks.TensorBoard(tmp_path, embeddings_freq=1, write_graph=write_graph)
    (tmp_path / "train").mkdir()
    with pytest.warns(UserWarning, match=r"does not show 'words'.*TableMonitor\(log_dir, proj"):
        logs_of(model_of(tf_sparse.DistEmbedding(9, 2, name="words")), [[1]], board)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"log_dir": "x", "every": "batch"}, '`every` must be "epoch" or a positive integer'),
        ({"log_dir": "x", "projector": True}, "`projector` must be a number of rows"),
        ({"projector": 5}, "need a `log_dir`"),
        ({"every": 5}, "need a `log_dir`"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        TableMonitor(**arguments)


def test_a_model_without_our_tables_is_refused_before_it_trains():
    model = model_of(keras.layers.Embedding(9, 2))
    with pytest.raises(ValueError, match="finds no table"):
        logs_of(model, [[1]])
    assert int(model.optimizer.iterations) == 0
