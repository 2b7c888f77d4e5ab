"""MovieLens test RMSE under each way of sending less, on two mirrored replicas.

The demo's model has no dense weights, so here all of a prediction passes through a small network.
"""

import statistics
from typing import Any

import keras
import movielens
import tensorflow as tf

import tf_sparse
from tf_sparse.distribute import Float16, Threshold, TopK

MODES = [
    (None, None),
    (Float16(), None),
    (TopK(0.01), None),
    (TopK(0.01, error_feedback=False), None),
    (Threshold(0.01), None),
    (None, "float16"),
    (None, "bfloat16"),
    (TopK(0.01), "bfloat16"),
]


def network(users: int, movies: int, mean: float, wire_dtype: str | None) -> keras.Model:
    ids = {name: keras.Input((), dtype="int64", name=name) for name in ("user", "movie")}
    user, movie = (
        tf_sparse.DistEmbedding(rows, movielens.WIDTH, wire_dtype=wire_dtype)(column)
        for rows, column in zip((users, movies), ids.values(), strict=True)
    )
    joined = keras.layers.Concatenate()([user, movie, user * movie])
    return keras.Model(ids, keras.layers.Dense(1)(keras.layers.Dense(64, "relu")(joined)) + mean)


def main() -> None:
    parser = movielens.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.set_defaults(epochs=2)  # after which the uncompressed model overfits
    arguments = parser.parse_args()
    data = movielens.load(arguments)
    train, test = movielens.split(data)
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def rmse(compression: Any, wire_dtype: str | None, seed: int) -> float:
        keras.utils.set_random_seed(seed)
        with strategy.scope():
            model = network(*movielens.shape_of(data, train), wire_dtype)
            model.compile(tf_sparse.SparseAdam(compression=compression), "mse")
        model.fit(movielens.features(train), train.stars, movielens.BATCH, arguments.epochs, 0)
        return movielens.rmse(model.predict(movielens.features(test), 4096, verbose=0), test)

    print("| compression | wire_dtype | mean RMSE | change | over the seeds |\n|" + " --- |" * 5)
    plain = None
    for mode in MODES:
        errors = [rmse(*mode, seed) for seed in range(arguments.seeds)]
        mean = statistics.mean(errors)
        plain = plain or mean
        cells = f"{mean:.4f} | {mean / plain - 1:+.2%} | {min(errors):.4f} to {max(errors):.4f}"
        print(f"| {mode[0]} | {mode[1]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
