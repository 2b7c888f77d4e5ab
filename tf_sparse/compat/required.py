"""The private names that this folder relies on. Importing tf_sparse fails if one has moved.

Most would fail loudly where they are used. But an attribute that Keras no longer reads, or a method
that it no longer calls, would only be ignored: a resumed job would start again at epoch 0.
"""

import functools
import importlib
import inspect
from types import CodeType
from typing import Any

import keras
import tensorflow as tf

_PYTHON = "tensorflow.python"
_TRAINER = "keras.src.backend.tensorflow.trainer"

# For "module:path", the private names that it must have.
ATTRIBUTES = {
    "keras:Layer": ["_clear_losses", "_flatten_layers", "_get_own_losses"],
    "keras:Model": ["_symbolic_build"],
    "keras:Optimizer": [
        "_filter_empty_gradients",
        "_overwrite_variables_directly_with_gradients",
        "_track_variable",
        "_use_weight_decay",
        "_var_key",
    ],
    "keras:Variable": [
        "_copy_trackable_to_cpu",
        "_direct_assign",
        "_export_to_saved_model_graph",
        "_initialize",
        "_initialize_with_initializer",
        "_restore_from_tensors",
        "_serialize_to_tensors",
        "_should_act_as_resource_variable",
        "_update_uid",
    ],
    "keras:callbacks.EarlyStopping": ["_set_monitor_op"],
    "keras:callbacks.TensorBoard": ["_log_weight_as_image"],
    "keras:optimizers": ["MultiOptimizer", "OptimizerMap"],
    "keras.src.backend.common:masking": ["get_keras_mask"],
    "keras.src.backend.common:stateless_scope": ["in_stateless_scope"],
    "keras.src.legacy.saving:legacy_h5_format": ["save_subset_weights_to_hdf5_group"],
    "keras.src.saving:saving_lib": [],
    "keras.src.saving.saving_lib:H5IOStore": ["has_path"],
    "keras.src.utils:naming": ["to_snake_case"],
    "keras.src.export:export_utils": ["get_input_signature", "make_tf_tensor_spec"],
    "keras.src.export:saved_model_export_archive": [],
    f"{_TRAINER}:Trainer": ["fit"],
    "tensorflow:Graph": ["_c_graph", "_distribution_strategy_stack"],
    "tensorflow:__internal__": ["get_enclosing_xla_context"],
    "tensorflow:__internal__.tracking": ["AutoTrackable"],
    "tensorflow:data.Dataset": ["_functions", "_inputs"],
    "tensorflow:saved_model.experimental.TrackableResource": [
        "_create_resource",
        "_resource_handle",
        "_restore_from_tensors",
        "_serialize_to_tensors",
    ],
    f"{_PYTHON}.data.ops:dataset_ops": ["_VariantDataset"],
    f"{_PYTHON}.data.ops:shard_op": ["_ShardDataset"],
    f"{_PYTHON}.ops.resource_variable_ops:BaseResourceVariable": ["read_value_no_copy"],
    f"{_PYTHON}.saved_model:save_context": ["_save_context"],
    f"{_PYTHON}:pywrap_tfe": ["TFE_Py_TapeSetIsStopped"],
    f"{_PYTHON}.client:pywrap_tf_session": ["SetHandleShapeAndType"],
    f"{_PYTHON}.data.ops:interleave_op": ["_ParallelInterleaveDataset"],
    f"{_PYTHON}.data.ops:map_op": ["_ParallelMapDataset"],
    f"{_PYTHON}.distribute:distribute_lib": ["_get_default_strategy"],
    f"{_PYTHON}.eager:context": ["anonymous_name"],
    f"{_PYTHON}.eager:context.Context": ["abort_collective_ops"],
    f"{_PYTHON}.eager:forwardprop_util": ["pack_tangents"],
    f"{_PYTHON}.eager.polymorphic_function:tracing_compilation": ["trace_function"],
    f"{_PYTHON}.eager:record": ["could_possibly_record", "record_operation"],
    f"{_PYTHON}.framework:auto_control_deps": ["register_acd_resource_resolver"],
    f"{_PYTHON}.framework:auto_control_deps_utils": ["register_read_only_resource_op"],
    f"{_PYTHON}.framework:config": ["is_op_determinism_enabled"],
    f"{_PYTHON}.framework:func_graph": ["func_graph_from_py_func"],
    f"{_PYTHON}.framework:func_graph.FuncGraph": [
        "captures",
        "function_captures",
        "mark_as_unsaveable",
    ],
    f"{_PYTHON}.framework:ops.gradient_registry": ["_registry"],
    f"{_PYTHON}.framework:ops.SymbolicTensor": ["_as_tf_output"],
    f"{_PYTHON}.ops:gradients_util": [
        "POSSIBLE_GRADIENT_TYPES_FIRST_ORDER",
        "PossibleTapeGradientTypes",
    ],
    f"{_PYTHON}.ops:handle_data_util": ["create_handle_data"],
    f"{_PYTHON}.ops.parallel_for:control_flow_ops": ["_pfor_impl"],
    f"{_PYTHON}.saved_model:save": [],
}

# For the function "module:path", the names that its code must use.
USES = {
    "keras:Layer._get_call_context": ["_clear_losses"],
    "keras:Layer.set_weights": ["layer_weights", "weights"],
    "keras:Layer.losses": ["_get_own_losses"],
    "keras:Model.fit": ["_initial_epoch", "_maybe_symbolic_build", "callbacks", "epoch_iterator"],
    "keras:layers.StringLookup.vocabulary_size": ["lookup_table"],
    "keras.src.saving.saving_lib:H5IOStore.get": ["_h5_entry_group", "_h5_entry_path"],
    "keras:Model._maybe_symbolic_build": ["reduce"],
    "keras:Optimizer.iterations": ["_iterations"],
    "keras:Optimizer._var_key": ["_unique_id"],
    "keras:Optimizer.exclude_from_weight_decay": ["_exclude_from_weight_decay_pattern"],
    "keras:optimizers.MultiOptimizer.build": ["_optimizer_map"],
    "keras:Sequential.build": ["_functional"],
    "keras:Variable.__init__": ["_initialize_with_initializer"],
    "keras:Variable.assign": ["_direct_assign"],
    "keras:Variable.value": ["_value"],
    "keras:callbacks.SwapEMAWeights._tf_swap_variables": [
        "_model_variables_moving_average",
        "_trainable_variables",
    ],
    "keras:Operation.__init__": ["_inbound_nodes", "_outbound_nodes"],
    "keras.src.ops.function:Function.__init__": ["_inputs_struct", "_outputs_struct"],
    "keras.src.ops.node:Node.__init__": ["_keras_history", "arguments"],
    "keras.src.ops.symbolic_arguments:SymbolicArguments.__init__": ["args", "kwargs"],
    f"{_PYTHON}.data.ops.random_op:_RandomDataset.__init__": ["_seed", "_seed2"],
    f"{_PYTHON}.data.ops.shuffle_op:_ShuffleDataset.__init__": ["_seed", "_seed2"],
    "keras.src.optimizers.base_optimizer:BaseOptimizer.build": [
        "_accumulated_gradients",
        "_model_variables_moving_average",
        "_trainable_variables",
    ],
    "keras:Optimizer.apply": ["_overwrite_variables_directly_with_gradients"],
    "keras.src.trainers.epoch_iterator:EpochIterator.reset": ["_num_batches", "data_adapter"],
    f"{_PYTHON}.ops.resource_variable_ops:ResourceVariable._init_from_args": ["_parent_trackable"],
    f"{_PYTHON}.eager.polymorphic_function:function_context.make_function_context": [
        "experimental_variable_policy"
    ],
    "keras:Model._make_function": ["one_step_on_data"],
    f"{_PYTHON}.framework:func_graph.FuncGraph.capture_call_time_value": ["output_spec"],
    f"{_TRAINER}:TFEpochIterator.__init__": [
        "_distributed_dataset",
        "experimental_distribute_dataset",
    ],
    f"{_PYTHON}.ops.custom_gradient:recompute_grad": ["inner_recompute_grad"],
    f"{_PYTHON}.distribute.input_lib:DistributedDataset.cardinality": ["_cardinality"],
    f"{_PYTHON}.distribute.input_lib:DistributedDatasetsFromFunction.cardinality": ["_cardinality"],
    f"{_PYTHON}.distribute.parameter_server_strategy_v2:ParameterServerStrategyV2.__init__": [
        "_cluster_resolver"
    ],
    f"{_PYTHON}.distribute.parameter_server_strategy_v2:ParameterServerStrategyV2Extended.__init__": [  # noqa: E501
        "_variable_partitioner"
    ],
    f"{_PYTHON}.ops.control_flow_v2_func_graphs:ControlFlowFuncGraph.__init__": [
        "is_control_flow_graph"
    ],
}


def _find(place: str) -> Any:
    """What "module:path" names, or None."""
    module, path = place.split(":")
    try:
        owner = importlib.import_module(module)
        if not hasattr(owner, first := path.split(".")[0]):
            importlib.import_module(f"{module}.{first}")
        return functools.reduce(getattr, path.split("."), owner)
    except (ImportError, AttributeError):
        return None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(own) for own in code.co_consts if isinstance(own, CodeType))
    return {*code.co_names, *code.co_varnames, *code.co_cellvars}.union(*inner)


def missing() -> list[str]:
    lost = []
    for place, names in ATTRIBUTES.items():
        owner = _find(place)
        lost += (
            [place] if owner is None else [f"{place}.{n}" for n in names if not hasattr(owner, n)]
        )
    for place, names in USES.items():
        found = _find(place)
        code = getattr(inspect.unwrap(getattr(found, "fget", found)), "__code__", None)
        used = _names_in(code) if code else set()
        lost += [f"{name} in {place}" for name in names if name not in used]
    return lost


def check() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"tf_sparse needs Keras's TensorFlow back end, but it is {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
    if lost := missing():
        raise ImportError(
            f"tf_sparse does not work with Keras {keras.__version__} and TensorFlow "
            f"{tf.__version__}, which lack private names that it relies on: {', '.join(lost)}. "
            "Upgrade tf_sparse, or install Keras 3.16 and TensorFlow 2.22."
        )
