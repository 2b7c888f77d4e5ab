"""Trains the MovieLens model with its tables sharded across workers.

With TF_CONFIG set, this process is one worker of that cluster. Otherwise it starts a cluster on
this machine, in a private network. If the job is killed, the same command resumes it.
"""

import os
import sys

import keras
import local_cluster
import movielens
import private_network

import tf_sparse


def main() -> int:
    parser = movielens.parser(__doc__)
    parser.add_argument(
        "--workers", type=int, default=2, help="how many to start, without TF_CONFIG"
    )
    arguments = parser.parse_args()
    data = movielens.load(arguments)
    if "TF_CONFIG" not in os.environ:
        if arguments.workers < 1:
            parser.error("--workers must be at least 1")
        private_network.enter()
        return local_cluster.run([[sys.executable, *sys.argv]] * arguments.workers)

    strategy = tf_sparse.distribute.MultiWorkerMirroredStrategy()
    chief = strategy.extended.should_checkpoint
    train, test = movielens.split(data)
    shape = movielens.shape_of(data, train)
    keras.utils.set_random_seed(0)  # each worker takes its share of one and the same shuffle
    with strategy.scope():
        model = movielens.build_model(*shape)
        movielens.compile_model(model)

    model.fit(
        movielens.features(train),
        train.stars,
        movielens.BATCH,
        arguments.epochs,
        verbose="auto" if chief else 0,
        callbacks=[tf_sparse.callbacks.BackupAndRestore(arguments.output / "backup")],
    )
    predicted = model.predict(movielens.features(test), movielens.BATCH, verbose=0)
    tf_sparse.save_checkpoint(model, arguments.output / "checkpoint")
    tf_sparse.export(model, arguments.output / "serving")
    if chief:
        held = sum(shard.shape[0] for shard in model.get_layer("movie_vector").weights)
        print(
            f"\n{strategy.num_replicas_in_sync} replicas; "
            f"this worker held {held:,} of {shape[1]:,} movies"
        )
        movielens.report(predicted, test, arguments.output)
    return 0


if __name__ == "__main__":
    sys.exit(main())
