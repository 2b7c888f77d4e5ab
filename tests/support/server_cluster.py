"""Two parameter servers and two workers on 127.0.0.1, with this process as their chief."""

import contextlib
import os
import tempfile

import clusters
import tensorflow as tf

SERVE = """
import tensorflow as tf
{}
task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, protocol="grpc").join()
"""


class ServerCluster(clusters.Cluster):
    def __init__(self, **tasks_by_job):
        super().__init__(chief=1, **tasks_by_job)
        self.running = {}
        self.own_folder = tempfile.TemporaryDirectory()  # so that relative paths are not shared

    def serve(self, job, index, plugin=True):
        command = ["-c", SERVE.format("import tf_sparse" if plugin else "")]
        self.running[job, index] = self.start(job, index, command, cwd=self.own_folder.name)

    def kill(self, job, index):
        self.running[job, index].kill()
        self.running[job, index].wait()


@contextlib.contextmanager
def connected(ps=2, worker=2, without_plugin=()):
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    with ServerCluster(ps=ps, worker=worker) as cluster:
        for task in cluster.tasks[1:]:
            cluster.serve(*task, plugin=task not in without_plugin)
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(cluster.jobs), task_type="chief", task_id=0, rpc_layer="grpc"
        )
        cluster.strategy = tf.distribute.ParameterServerStrategy(resolver)
        yield cluster
