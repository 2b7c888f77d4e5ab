"""Lists the private names that this folder relies on, and fails the import if one has moved.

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
_SERVERS = f"{_PYTHON}.distribute.parameter_server_strategy_v2"
_TRAINER = "keras.src.backend.tensorflow.trainer"

# For "module:path", the private names that it must have, besides those that USES implies.
ATTRIBUTES = {
    "keras:Layer": ["_get_own_losses"],
    "keras:Optimizer": ["_filter_empty_gradients", "_track_variable", "_use_weight_decay"],
    "keras:Variable": [
        "_copy_trackable_to_cpu",
        "_export_to_saved_model_graph",
        "_initialize",
        "_restore_from_tensors",
        "_serialize_to_tensors",
        "_should_act_as_resource_variable",
        "_update_uid",
    ],
    "keras:optimizers": ["MultiOptimizer", "OptimizerMap"],
    "keras.src.backend.common:masking": ["get_keras_mask"],
    "keras.src.backend.common:stateless_scope": ["in_stateless_scope"],
    "keras.src.saving:saving_lib.H5IOStore": ["close", "get", "has_path"],
    "keras.src.utils:naming": ["to_snake_case"],
    "keras.src.export:export_utils": ["get_input_signature", "make_tf_tensor_spec"],
    f"{_TRAINER}:TFEpochIterator": ["num_batches"],
    "tensorflow:Graph": ["_c_graph", "_distribution_strategy_stack", "building_function"],
    "tensorflow:Operation": ["_set_attr"],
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
    f"{_PYTHON}.data.ops.structured_function:StructuredFunctionWrapper": ["function"],
    f"{_PYTHON}.saved_model:save_context._save_context": [
        "enter_save_context",
        "exit_save_context",
        "in_save_context",
        "options",
    ],
    f"{_PYTHON}:pywrap_tfe": ["TFE_Py_TapeSetIsStopped"],
    f"{_PYTHON}.client:pywrap_tf_session": ["SetHandleShapeAndType"],
    f"{_PYTHON}.data.ops:interleave_op": ["_ParallelInterleaveDataset"],
    f"{_PYTHON}.data.ops:map_op": ["_ParallelMapDataset"],
    f"{_PYTHON}.distribute:distribute_lib": ["_get_default_strategy"],
    f"{_PYTHON}.eager:context": ["FunctionCallOptions", "anonymous_name", "context"],
    f"{_PYTHON}.eager:context.Context": ["abort_collective_ops", "function_call_options"],
    f"{_PYTHON}.eager:context.FunctionCallOptions": ["config_proto_serialized", "executor_type"],
    f"{_PYTHON}.eager:forwardprop_util": ["pack_tangents"],
    f"{_PYTHON}.eager:forwardprop_util.TangentInfo": ["tangents"],
    f"{_PYTHON}.eager.polymorphic_function:concrete_function.ConcreteFunction": ["captured_inputs"],
    f"{_PYTHON}.eager.polymorphic_function:attributes": ["XLA_COMPILE_OPTIONAL"],
    f"{_PYTHON}.eager:record": ["could_possibly_record", "record_operation"],
    f"{_PYTHON}.framework:auto_control_deps": ["register_acd_resource_resolver"],
    f"{_PYTHON}.framework:auto_control_deps_utils": ["register_read_only_resource_op"],
    f"{_PYTHON}.framework:config": ["is_op_determinism_enabled"],
    "tensorflow.core.function.capture:capture_container.FunctionCaptures": ["by_ref_external"],
    f"{_PYTHON}.framework:func_graph.FuncGraph": [
        "capture",
        "captures",
        "function_captures",
        "mark_as_unsaveable",
        "outer_graph",
    ],
    f"{_PYTHON}.framework:ops.gradient_registry": ["_registry"],
    f"{_PYTHON}.framework:ops.SymbolicTensor": ["_as_tf_output", "value_index"],
    f"{_PYTHON}.framework:tensor_util.IsTensorLike": ["is_tensor_like"],
    f"{_PYTHON}.ops:gradients_util": [
        "POSSIBLE_GRADIENT_TYPES_FIRST_ORDER",
        "POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER",
        "PossibleTapeGradientTypes",
    ],
}

# The functions that call_stack.py knows by the name or the module of their frames.
FRAMES = [
    f"{_TRAINER}:Trainer.fit",
    f"{_TRAINER}:Trainer._maybe_symbolic_build",
    f"{_TRAINER}:Trainer.make_predict_function",
    "keras.src.callbacks.tensorboard:TensorBoard._log_weight_as_image",
    "keras.src.export.saved_model:export_saved_model",
    "keras.src.legacy.saving.legacy_h5_format:save_subset_weights_to_hdf5_group",
    "keras.src.optimizers.base_optimizer:BaseOptimizer.apply",
    "keras.src.saving.saving_lib:save_weights_only",
    "keras.src.trainers.trainer:model_supports_jit",
    f"{_PYTHON}.eager.backprop:_gradient_function",
    f"{_PYTHON}.eager.imperative_grad:imperative_grad",
    f"{_PYTHON}.autograph.impl.api:converted_call",
    f"{_PYTHON}.framework.func_graph:func_graph_from_py_func",
    f"{_PYTHON}.ops.parallel_for.control_flow_ops:_pfor_impl",
    f"{_PYTHON}.saved_model.save:save",
]

# For the function "module:path", the names that its code must use.
USES = {
    "keras:Layer._get_call_context": ["_clear_losses"],
    "keras:Layer._clear_losses": ["_clear_losses"],  # that of each inner layer
    "keras:Layer._flatten_layers": ["include_self", "recursive"],
    "keras:Model._symbolic_build": ["data_batch"],
    "keras:callbacks.EarlyStopping._set_monitor_op": ["monitor_op"],
    "keras:Layer.set_weights": ["layer_weights", "weights"],
    "keras:Layer.losses": ["_get_own_losses"],
    "keras:Model.fit": ["_initial_epoch", "_maybe_symbolic_build", "callbacks", "epoch_iterator"],
    "keras:layers.StringLookup.vocabulary_size": ["lookup_table"],
    "keras.src.saving.saving_lib:H5IOStore.get": ["_h5_entry_group", "_h5_entry_path"],
    "keras:Model._maybe_symbolic_build": ["reduce"],
    "keras:Optimizer._overwrite_variables_directly_with_gradients": ["grads", "v", "vars"],
    "keras:Optimizer.get_config": ["_learning_rate"],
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
    "keras.src.ops.node:Node.__init__": ["_keras_history", "arguments", "operation"],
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
    f"{_PYTHON}.ops.resource_variable_ops:ResourceVariable._init_from_args": [
        "_parent_trackable",
        "experimental_enable_variable_lifting",
    ],
    "keras.src.trainers.trainer:model_supports_jit": ["model", "supports_jit"],
    f"{_PYTHON}.eager.backprop:_gradient_function": ["forward_pass_name_scope"],
    f"{_PYTHON}.ops.handle_data_util:create_handle_data": ["shape_and_type"],
    f"{_PYTHON}.eager.polymorphic_function:function_context.make_function_context": [
        "experimental_variable_policy"
    ],
    f"{_PYTHON}.framework:func_graph.FuncGraph.capture_call_time_value": ["output_spec"],
    f"{_TRAINER}:TFEpochIterator.__init__": [
        "_distributed_dataset",
        "experimental_distribute_dataset",
    ],
    f"{_PYTHON}.ops.custom_gradient:recompute_grad": ["inner_recompute_grad"],
    f"{_PYTHON}.distribute.input_lib:DistributedDataset.cardinality": ["_cardinality"],
    f"{_PYTHON}.distribute.input_lib:DistributedDatasetsFromFunction.cardinality": ["_cardinality"],
    f"{_SERVERS}:ParameterServerStrategyV2.__init__": ["_cluster_resolver"],
    f"{_SERVERS}:ParameterServerStrategyV2Extended.__init__": ["_variable_partitioner"],
    f"{_PYTHON}.ops.control_flow_v2_func_graphs:ControlFlowFuncGraph.__init__": [
        "is_control_flow_graph"
    ],
}


def _find(place: str) -> Any:
    module, path = place.split(":")
    try:
        owner = importlib.import_module(module)
        if not hasattr(owner, first := path.split(".")[0]):
            importlib.import_module(f"{module}.{first}")
        return functools.reduce(getattr, path.split("."), owner)
    except (ImportError, AttributeError):
        return None


def _function_at(place: str) -> Any:
    """Returns the function or getter that "module:path" names, without decorators, or None."""
    found = _find(place)
    function = inspect.unwrap(getattr(found, "fget", found))
    return function if hasattr(function, "__code__") else None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_varnames, *code.co_cellvars}.union(*inner)


def missing() -> list[str]:
    """Returns the listed names that the installed Keras and TensorFlow lack."""
    lost = []
    for place, names in ATTRIBUTES.items():
        owner = _find(place)
        absent = [f"{place}.{name}" for name in names if not hasattr(owner, name)]
        lost += [place] if owner is None else absent
    for place, names in USES.items():
        used = _names_in(function.__code__) if (function := _function_at(place)) else set()
        lost += [f"{name} in {place}" for name in names if name not in used]
    for place in FRAMES:
        module, path = place.split(":")
        function = _function_at(place)
        frame = function and (function.__globals__["__name__"], function.__code__.co_name)
        if frame != (module, path.split(".")[-1]):
            lost.append(f"the frame of {place}")
    return lost


def check() -> None:
    """Raises `ImportError` unless Keras runs on TensorFlow, and both have the listed names."""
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
