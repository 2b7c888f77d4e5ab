"""Finds out, from the graphs that TensorFlow ran, what it compiled."""

import collections
import types

from tensorflow.python.eager import context


def executed(action):
    """Returns the nodes that ran outside XLA, their types, and the inputs of each program.

    `action` must call a step for the first time, which is when TensorFlow records its graph.
    """
    context.enable_graph_collection()
    try:
        action()
        recorded = context.export_run_metadata().function_graphs
    finally:
        context.disable_graph_collection()
    parts = ([node for part in one.partition_graphs for node in part.node] for one in recorded)
    nodes = max(parts, key=len)
    programs = [list(node.input) for node in nodes if node.op == "_XlaCompile"]
    ops = collections.Counter(node.op for node in nodes)
    return types.SimpleNamespace(nodes=nodes, ops=ops, programs=programs)


def products(ops):
    """Returns the types that multiply matrices."""
    return [op for op in ops if "MatMul" in op or op == "Einsum"]
