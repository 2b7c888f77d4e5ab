import pytest
import tensorflow as tf

from tf_sparse.compat.tf.hash_table import HashTable

probes = pytest.mark.probes
KEYS = [5, -1, 7]


def filled():
    table = HashTable(2)
    table.insert(tf.constant(KEYS[:2], tf.int64), tf.constant([[1, 2], [3, 4]]))
    return table


def found(find):
    return find(tf.constant(KEYS, tf.int64)).numpy().tolist()


@probes("HashTable", "HashTable.find", "HashTable.insert", "HashTable.remove", "HashTable.keys")
def test_each_table_keeps_what_it_is_given():
    table = filled()
    assert found(table.find) == [[1, 2], [3, 4], [0, 0]]
    table.remove(tf.constant([5], tf.int64))
    assert found(table.find) == [[0, 0], [3, 4], [0, 0]]
    assert table.keys().numpy().tolist() == KEYS[1:2]
    assert found(HashTable(2).find) == [[0, 0]] * 3


@probes("HashTable._create_resource")
@probes("HashTable._serialize_to_tensors", "HashTable._restore_from_tensors")
def test_a_saved_model_holds_the_contents(tmp_path):
    module, keys = tf.Module(), tf.constant(KEYS, tf.int64)
    module.table = filled()
    module.find = tf.function(module.table.find, [tf.TensorSpec([None], tf.int64)], autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    module.table.remove(keys)
    loaded = tf.saved_model.load(str(tmp_path))
    assert found(loaded.find) == [[1, 2], [3, 4], [0, 0]]
