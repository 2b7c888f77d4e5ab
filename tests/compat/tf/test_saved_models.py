import pytest
import tensorflow as tf

from tf_sparse.compat.tf import saved_models

probes = pytest.mark.probes


def function(body):
    return tf.function(body, input_signature=[], autograph=False)


def save(folder, **attributes):
    root = saved_models.new_trackable()
    for name, value in attributes.items():
        setattr(root, name, value)
    tf.saved_model.save(root, str(folder))


def refusing():
    saved_models.refuse_saving("the reason")
    return tf.constant(1)


@probes("refuse_saving")
@pytest.mark.parametrize(
    "body",
    [
        refusing,
        lambda: function(refusing)(),
        lambda: tf.cond(tf.random.uniform([]) < 1, refusing, lambda: 0),
    ],
    ids=["directly", "in a function", "in a branch"],
)
def test_a_refused_function_runs_but_is_not_saved(tmp_path, body):
    traced = function(body)
    assert traced() == refusing() == 1
    with pytest.raises(ValueError, match="the reason"):
        save(tmp_path, serve=traced)


@probes("separate_traces")
def test_a_block_shares_no_trace_with_what_comes_before_or_after():
    traces = []
    number = function(lambda: traces.append(True) or tf.constant(len(traces)))
    assert number() == 1
    for expected in (2, 3):
        with saved_models.separate_traces():
            assert number() == number() == expected
    assert number() == 1


@probes("separate_traces")
def test_a_save_goes_on_after_the_block(tmp_path):
    traces = []
    inner = function(lambda: traces.append(True) or tf.constant(len(traces)))

    def serve():
        before = inner()
        with saved_models.separate_traces():
            inside = inner()
        return tf.stack([before, inside, inner()])

    save(tmp_path, serve=function(serve))
    before, inside, after = tf.saved_model.load(str(tmp_path)).serve()
    assert before == after != inside


@probes("new_trackable")
def test_an_attribute_may_be_called_variables(tmp_path):
    save(tmp_path, variables=[tf.Variable(3.0)])
    assert tf.saved_model.load(str(tmp_path)).variables[0] == 3
    with pytest.raises(AttributeError):
        tf.Module().variables = []


@probes("parse_graphs")
def test_a_saved_model_is_parsed_and_another_file_is_not(tmp_path):
    save(tmp_path, sine=function(lambda: tf.sin(1.0)))
    (graph,) = saved_models.parse_graphs((tmp_path / "saved_model.pb").read_bytes())
    assert "Sin" in {node.op for f in graph.graph_def.library.function for node in f.node_def}
    assert saved_models.parse_graphs(b"some notes") is None


@probes("owners_of_captures")
def test_variables_and_vocabularies_are_found_but_not_constants():
    variable, constant = tf.Variable(1), tf.ones([1000], tf.int32)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
    traced = function(lambda: variable + constant + table[tf.constant("a")]).get_concrete_function()
    assert len(traced.captured_inputs) > 2
    assert set(map(id, saved_models.owners_of_captures(traced))) == {id(variable), id(table)}
