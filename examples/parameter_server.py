"""Trains the MovieLens model on parameter servers.

With TF_CONFIG set, this process is the chief, a server ("ps") or a worker of that cluster.
Otherwise it starts a cluster on this machine, in a private network. If the job is killed, the same
command resumes it.
"""

import argparse
import math
import os
import sys

# TensorFlow needs this in every task to notice a lost one.
os.environ.setdefault("GRPC_FAIL_FAST", "use_caller")

import keras
import local_cluster
import movielens
import numpy as np
import private_network
import tensorflow as tf

import tf_sparse


def train(
    arguments: argparse.Namespace, resolver: tf.distribute.cluster_resolver.ClusterResolver
) -> None:
    data = movielens.load(arguments)
    train, test = movielens.split(data)
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = movielens.build_model(*movielens.shape_of(data, train))
        movielens.compile_model(model)

    def training_batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
        ratings = tf.data.Dataset.from_tensor_slices((movielens.features(train), train.stars))
        share = ratings.shard(context.num_input_pipelines, context.input_pipeline_id)
        return share.shuffle(len(train.stars)).repeat().batch(movielens.BATCH).prefetch(2)

    def test_batches() -> tf.data.Dataset:
        ratings = tf.data.Dataset.from_tensor_slices((movielens.features(test), test.stars))
        return ratings.batch(movielens.BATCH)

    trainer = tf_sparse.distribute.ParameterServerTrainer(model, strategy, arguments.grads_to_wait)
    trainer.fit(
        training_batches,
        arguments.epochs,
        steps_per_epoch=math.ceil(len(train.stars) / movielens.BATCH),
        callbacks=[tf_sparse.callbacks.BackupAndRestore(arguments.output / "backup")],
        validation_data=test_batches,
    )
    predicted = np.asarray(model(movielens.features(test)))
    tf_sparse.save_checkpoint(model, arguments.output / "checkpoint")
    tf_sparse.export(model, arguments.output / "serving")
    servers, workers = map(resolver.cluster_spec().num_tasks, ("ps", "worker"))
    print(f"\n{servers} servers and {workers} workers; {trainer.version:,} updates")
    movielens.report(predicted, test, arguments.output)


def main() -> int:
    parser = movielens.parser(__doc__)
    parser.add_argument(
        "--servers", type=int, default=2, help="how many to start, without TF_CONFIG"
    )
    parser.add_argument("--workers", type=int, default=2, help="likewise")
    parser.add_argument("--grads-to-wait", type=int, default=1, help="above 1 is synchronous")
    arguments = parser.parse_args()
    if min(arguments.servers, arguments.workers, arguments.grads_to_wait) < 1:
        parser.error("--servers, --workers and --grads-to-wait must be at least 1")

    if "TF_CONFIG" not in os.environ:
        private_network.enter()
        movielens.load(arguments)  # refuses a bad file before anything is started
        with local_cluster.Cluster(
            chief=1, ps=arguments.servers, worker=arguments.workers
        ) as cluster:
            tasks = [cluster.start(*task, [sys.executable, *sys.argv]) for task in cluster.tasks]
            return local_cluster.wait(tasks, needed=1)

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if resolver.task_type == "chief":
        train(arguments, resolver)
    else:
        # Having imported tf_sparse, it can run our ops. The chief tells it everything else.
        protocol = resolver.rpc_layer or "grpc"
        tf.distribute.Server(
            resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol
        ).join()
    return 0


if __name__ == "__main__":
    sys.exit(main())
