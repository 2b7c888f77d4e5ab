import re
from pathlib import Path

import keras
import keras_rs
import numpy as np
import retrieval
from helpers import run_python
from ratings import Ratings
from twins import assert_alike, assert_plain_export

import tf_sparse


def test_a_history_has_only_the_users_earlier_movies():
    users, movies = np.array([5, 2**40] * 10), np.arange(20)
    train, test = retrieval.split(Ratings(users, movies, np.ones(20)))
    assert test.movies.tolist() == [18, 19] and test.queries["user"].tolist() == [5, 2**40]
    assert test.queries["history"].to_list() == [list(range(0, 18, 2)), list(range(1, 19, 2))]
    assert train.queries["history"].to_list()[8:11] == [list(range(0, 16, 2)), [], [1]]


def test_the_server_beats_the_baseline_and_takes_up_a_new_movie(tmp_path):
    output = run_python(Path(retrieval.__file__), "--output", tmp_path)
    served, popular = map(
        float, re.search(r": (\S+) \(the most popular movies: (\S+)\)", output).groups()
    )
    assert served > 1.2 * popular > 0
    *before, fans, everyone = map(int, re.findall(r"(\d+)% of", output))
    assert before == [0, 0] and fans > 50 and fans > 2 * everyone


def test_the_interaction_layers_of_keras_rs_train_as_on_stock_tables(tmp_path):
    def trained(embedding, optimizer):
        keras.utils.set_random_seed(1)
        ids = keras.Input((2,), dtype="int64")
        table = embedding(9, 4, weights=np.linspace(-1, 1, 36, dtype="float32").reshape(9, 4))
        rows = [table(ids[:, 0]), table(ids[:, 1])]
        start = keras.initializers.GlorotUniform(1)
        crossed = keras_rs.layers.FeatureCross(kernel_initializer=start)(*rows)
        model = keras.Model(ids, keras_rs.layers.DotInteraction()([crossed, rows[1]]))
        model.compile(optimizer(0.1), "mse")
        model.fit(examples, np.ones(3), verbose=0, shuffle=False)
        return model

    examples = np.array([[1, 2], [1, 1], [8, 0]])
    model = trained(tf_sparse.DistEmbedding, tf_sparse.SparseSGD)
    twin = trained(keras.layers.Embedding, keras.optimizers.SGD)
    assert_alike(model.get_weights(), twin.get_weights())
    tf_sparse.export(model, tmp_path)
    assert_plain_export(tmp_path, examples, twin(examples))
