"""A chief frees the shards of its killed predecessor. One process stands in for all the tasks."""

import tensorflow as tf

from tf_sparse.cluster.leftovers import ShardList


def test_a_new_chief_frees_only_the_shards_that_were_made_at_its_address():
    old, dropped, anothers, new = (tf.Variable(tf.ones([4, 2], tf.bfloat16)) for _ in range(4))
    for chief, variable in (("first:1", old), ("first:1", dropped), ("second:1", anothers)):
        ShardList.of(chief, old.device).add(variable)
    handle = tf.io.parse_tensor(tf.io.serialize_tensor(dropped.handle), tf.resource)
    del dropped
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)
    ShardList.of("first:1", old.device).add(new)
    assert tf.size(old.read_value()) == 8

    ShardList("first:1", old.device)  # as the first call of `of` does in another process
    sizes = [tf.raw_ops.VariableShape(input=v.handle).numpy().prod() for v in (old, new, anothers)]
    assert sizes == [0, 0, 8]
    assert not tf.raw_ops.VarIsInitializedOp(resource=handle)
