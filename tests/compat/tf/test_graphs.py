import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import mirrored, run_python

from tf_sparse.compat.tf import graphs

probes = pytest.mark.probes


def function(body, **options):
    return tf.function(body, autograph=False, **options)


def in_function(question, **options):
    """Returns what `question` says as a function is traced. The next two are alike."""
    answers = []
    function(lambda: answers.append(question()), **options).get_concrete_function()
    return answers[0]


def in_loop(question):
    answers = []
    tf.while_loop(lambda i: i < 1, lambda i: answers.append(question()) or [i + 1], [0])
    return answers[0]


def in_branch(question):
    answers = []
    tf.cond(tf.random.uniform([]) < 1, lambda: answers.append(question()) or 1, lambda: 0)
    return answers[0]


@probes("compiling_with_xla")
def test_xla_is_seen_through_loops_and_inner_functions():
    ask = graphs.compiling_with_xla
    answers = in_function(lambda: [ask(), in_loop(ask), in_function(ask)], jit_compile=True)
    assert answers == [True] * 3
    assert not ask() and not in_function(ask)


DETERMINISM = """
import tensorflow as tf
from tf_sparse.compat.tf.graphs import determinism_is_on
before = determinism_is_on()
tf.config.experimental.enable_op_determinism()
print("answers:", before, determinism_is_on())
"""


@probes("determinism_is_on")
def test_determinism_is_seen():
    """This has a process to itself, because there is no public way to turn determinism off."""
    assert "answers: False True" in run_python("-c", DETERMINISM)


@probes("current_graph", "is_control_flow", "in_control_flow")
def test_loops_and_branches_are_told_from_functions():
    ask = graphs.in_control_flow
    assert in_function(lambda: [ask(), in_loop(ask), in_branch(ask)]) == [False, True, True]
    assert not in_function(lambda: in_loop(lambda: in_function(ask)))
    assert graphs.current_graph() is None and not graphs.is_control_flow(None) and not in_loop(ask)
    assert in_function(lambda: graphs.current_graph() is tf.constant(0).graph)


@probes("enclosing_graphs")
def test_enclosing_graphs_end_at_the_nearest_function():
    def ask():
        return list(graphs.enclosing_graphs())

    def body():
        return graphs.current_graph(), in_loop(lambda: in_branch(ask))

    graph, found = in_function(lambda: in_function(body))
    assert list(map(graphs.is_control_flow, found)) == [True, True, False] and found[-1] is graph
    assert ask() == []


@probes("is_nested_in_current")
def test_inner_graphs_are_told_from_outer_and_unrelated_ones():
    get, unrelated = graphs.current_graph, in_function(graphs.current_graph)

    def body():
        graph = get()
        assert all(map(graphs.is_nested_in_current, [graph, in_loop(get), in_function(get)]))
        assert not any(map(graphs.is_nested_in_current, [unrelated, None]))
        return in_loop(lambda: graphs.is_nested_in_current(graph))

    assert in_function(body) is False


@probes("directly_in_strategy_run")
@pytest.mark.parametrize("strategy", [tf.distribute.get_strategy, lambda: mirrored(2)])
def test_the_steps_of_keras_are_directly_in_run(strategy):
    ask, answers = graphs.directly_in_strategy_run, {}

    def asking(name):
        def step(self, data):
            answers[name] = [ask(), in_loop(ask), in_function(ask)]
            return data if name == "predict" else {}

        return tf.autograph.experimental.do_not_convert(step)

    class Model(keras.Sequential):
        train_step, test_step, predict_step = map(asking, ["fit", "evaluate", "predict"])

    with strategy().scope():
        model = Model([keras.Input((1,)), keras.layers.Identity()])
        model.compile(jit_compile=False)
    for name in ("fit", "evaluate", "predict"):
        getattr(model, name)(np.ones((2, 1)), verbose=0)
        assert answers[name] == [True, True, False]


@probes("directly_in_strategy_run")
def test_nothing_else_is_directly_in_run():
    ask, strategy = graphs.directly_in_strategy_run, tf.distribute.OneDeviceStrategy("CPU:0")

    def in_scope():
        with strategy.scope():
            return ask()

    assert not ask() and not strategy.run(ask)
    assert not in_function(ask) and not in_function(in_scope)
    assert not strategy.run(lambda: in_function(ask))


@probes("outside_control_flow", "captured_at_each_level")
def test_an_op_is_made_outside_and_captured_level_by_level():
    def innermost():
        with graphs.outside_control_flow():
            outside = tf.random.uniform([])
        inside = graphs.captured_at_each_level(outside)
        branch, loop, outer = graphs.enclosing_graphs()
        (middle,) = (source for source, captured in branch.captures if captured is inside)
        return [outside.graph, middle.graph, inside.graph] == [outer, loop, branch]

    assert in_function(lambda: in_loop(lambda: in_branch(innermost)))
    with graphs.outside_control_flow():
        assert tf.executing_eagerly()


def called_in_a_branch(mend):
    """Calls a function with a value that is made at each call, as the key of a collective is."""

    @function
    def step():
        key = graphs.current_graph().capture_call_time_value(lambda: tf.ones([]), tf.TensorSpec([]))
        mend()
        return key

    return function(lambda: tf.cond(tf.random.uniform([]) < 1, step, lambda: 0.0))()


@probes("allow_calls_in_control_flow")
def test_a_branch_can_call_a_function_with_a_value_that_is_fed_late():
    assert called_in_a_branch(graphs.allow_calls_in_control_flow) == 1


def test_a_stock_branch_leaves_such_a_value_unfed():
    with pytest.raises(tf.errors.InvalidArgumentError, match="must feed a value"):
        called_in_a_branch(lambda: None)


@probes("opaque")
def test_nothing_is_inferred_of_an_opaque_tensor():
    @function
    def body():
        hidden = graphs.opaque(tf.constant([1, 2]))
        assert hidden.shape.rank is None and tf.get_static_value(hidden) is None
        return hidden

    assert body().numpy().tolist() == [1, 2]
