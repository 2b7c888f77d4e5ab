"""Trains a two-tower retrieval model on MovieLens, and exports one that returns the best movies.

A user is described by their id and by the movies that they rated just before. One dynamic table
serves both that history and the candidates. Each user's latest ratings are held out.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import keras
import keras_rs
import numpy as np
import tensorflow as tf
from ratings import Ratings, load
from text_files import TextError

import tf_sparse

WIDTH, BATCH, HISTORY, TOP = 64, 512, 20, 100
HELD_OUT = 0.1  # of each user's ratings


class Examples(NamedTuple):
    queries: dict[str, Any]  # "user", and the ragged "history"
    movies: np.ndarray


def split(ratings: Ratings) -> tuple[Examples, Examples]:
    """Takes ratings in order of time, and returns those to train on and those to test on."""
    ratings = ratings.take(np.argsort(ratings.users, kind="stable"))
    _, firsts, counts = np.unique(ratings.users, return_index=True, return_counts=True)
    first, count, places = *np.repeat([firsts, counts], counts, 1), np.arange(counts.sum())
    history = tf.gather(
        ratings.movies, tf.ragged.range(np.maximum(first, places - HISTORY), places)
    )
    is_late = places - first >= (1 - HELD_OUT) * count
    train, test = (
        Examples(
            {"user": ratings.users[chosen], "history": tf.gather(history, chosen)},
            ratings.movies[chosen],
        )
        for chosen in (places[~is_late], places[is_late])
    )
    return train, test


def towers() -> tuple[keras.Model, keras.Model]:
    tables = tf_sparse.DistEmbeddingCollection(
        tables={
            "users": tf_sparse.DynamicTable(1_000_000, WIDTH, learning_rate_scale=0.2),
            "movies": tf_sparse.DynamicTable(1_000_000, WIDTH),
        },
        features={
            "user": "users",
            "history": tf_sparse.Feature("movies", combiner="sqrtn"),
            "movie": "movies",
        },
    )
    query = {
        "user": keras.Input((), dtype="int64", name="user"),
        "history": keras.Input((None,), dtype="int64", ragged=True, name="history"),
    }
    found = tables(query)
    movie = keras.Input((), dtype="int64", name="movie")
    return (
        keras.Model(query, found["user"] + found["history"]),
        keras.Model(movie, tables({"movie": movie})["movie"]),
    )


class InBatchSoftmax(keras.Model):
    """Each query must pick its own movie from among those of the whole batch."""

    def __init__(self, query_tower: keras.Model, movie_tower: keras.Model) -> None:
        super().__init__()
        self.query_tower, self.movie_tower = query_tower, movie_tower
        # A popular movie is often another query's negative, and would be punished for it.
        self.correct = keras_rs.layers.SamplingProbabilityCorrection()
        self.remove_hits = keras_rs.layers.RemoveAccidentalHits()

    def call(self, inputs: dict[str, Any], training: bool = False) -> tf.Tensor:
        queries = self.query_tower(inputs["query"], training=training)
        movies = self.movie_tower(inputs["movie"], training=training)
        logits = self.correct(tf.matmul(queries, movies, transpose_b=True), inputs["share"])
        return self.remove_hits(logits, tf.eye(tf.shape(logits)[0]), inputs["movie"])

    def compute_loss(self, x: Any, y: Any, y_pred: tf.Tensor, *_: Any, **__: Any) -> tf.Tensor:
        diagonal = tf.range(tf.shape(y_pred)[0])
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(diagonal, y_pred))


def top_movies(
    query_tower: keras.Model, movie_tower: keras.Model, movies: np.ndarray
) -> keras.Model:
    """keras-rs keeps candidates' ids in 32 bits, so it is asked for places in `movies`."""
    search = keras_rs.layers.BruteForceRetrieval(
        movie_tower(movies), k=min(TOP, len(movies)), return_scores=False
    )
    places = search(query_tower.output)
    return keras.Model(
        query_tower.input,
        keras.layers.Lambda(lambda best: tf.gather(movies, best), (search.k,))(places),
    )


def recall(found: np.ndarray, movies: np.ndarray) -> float:
    """Returns the share of the movies that are in their row of `found`."""
    return float(np.mean(np.any(found == movies[:, None], 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", nargs="?", type=Path, help="default: a sample of 100,004")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("retrieval_output"))
    arguments = parser.parse_args()
    try:
        train, test = split(load(arguments.ratings, by_time=True))
    except TextError as error:
        sys.exit(str(error))
    if not len(test.movies):
        sys.exit(f"No user has {1 / HELD_OUT:.0f} ratings, so there are none to test on.")

    keras.utils.set_random_seed(0)
    movies, places, counts = np.unique(train.movies, return_inverse=True, return_counts=True)
    share = (counts / counts.sum())[places].astype("float32")
    data = tf.data.Dataset.from_tensor_slices(
        {"query": train.queries, "movie": train.movies, "share": share}
    )
    query_tower, movie_tower = towers()
    model = InBatchSoftmax(query_tower, movie_tower)
    model.compile(tf_sparse.SparseAdam(0.005, bias_correction="per_row"), steps_per_execution=20)
    model.fit(
        data.shuffle(100_000).ragged_batch(BATCH), epochs=arguments.epochs, verbose=2, shuffle=False
    )

    tf_sparse.export(top_movies(query_tower, movie_tower, movies), arguments.output)
    served = tf.saved_model.load(arguments.output)
    batches = tf.data.Dataset.from_tensor_slices(test.queries).ragged_batch(BATCH)
    found = np.concatenate([served.serve(batch) for batch in batches])
    popular = movies[np.argsort(-counts, kind="stable")[None, :TOP]]
    print(
        f"Recall at {TOP} of the export in {arguments.output}: {recall(found, test.movies):.3f} "
        f"(the most popular movies: {recall(popular, test.movies):.3f})"
    )


if __name__ == "__main__":
    main()
