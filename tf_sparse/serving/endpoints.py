"""The functions of an export, and the names of their inputs and outputs."""

import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_sparse.compat.keras.models import as_tensor_spec, export_signature, symbolic_inputs
from tf_sparse.compat.tf.saved_models import separate_traces
from tf_sparse.layers import served
from tf_sparse.step.inputs.features import form_of

_COMPOSITE = tf.RaggedTensorSpec | tf.SparseTensorSpec
_TAKEN = ("serve", "serving_default", "predict", "update", "signatures", "variables")


class Endpoint(NamedTuple):
    """A function to export, with the specs and the names of its inputs."""

    call: Callable[..., Any]
    specs: Sequence[Any]  # a nest for each argument
    names: Sequence[str]  # one for each spec, in `tf.nest`'s order

    def function(self, server: served.Server) -> Any:
        """Returns a `tf.function` whose lookups go to the server. It takes ragged inputs whole."""

        def call(arguments: Sequence[Any]) -> Any:
            parts = tf.nest.flatten(arguments, expand_composites=True)
            parts = list(map(_as_declared, parts, self._part_names()))
            arguments = tf.nest.pack_sequence_as(arguments, parts, expand_composites=True)
            # A nested tf.function must neither use a trace from training, nor leave one for
            # training or for the next export.
            with served.by(server), separate_traces():
                return self.call(*arguments)

        # `serving_default` calls unnamed inputs after the parameter, and clients rely on that.
        ragged = any(isinstance(spec, _COMPOSITE) for spec in tf.nest.flatten(self.specs))
        wrapper = (lambda *inputs: call(inputs)) if ragged else (lambda *args: call(args))
        return tf.function(
            wrapper, tf.nest.map_structure(_with_usable_name, self.specs), autograph=False
        )

    def by_name(self, function: Any) -> Any:
        """Returns a form of the function that takes and returns a plain tensor for each name."""
        parts = tf.nest.flatten(self.specs, expand_composites=True)
        named = [
            tf.TensorSpec(part.shape, part.dtype, name)
            for part, name in zip(parts, self._part_names(), strict=True)
        ]

        def call(*tensors: tf.Tensor) -> dict[str, Any]:
            arguments = tf.nest.pack_sequence_as(self.specs, tensors, expand_composites=True)
            return _in_plain_tensors(_named_outputs(function(*arguments)))

        return tf.function(call, named, autograph=False)

    def _part_names(self) -> list[str]:
        """Returns a name for each plain tensor of the inputs, in `tf.nest`'s order."""
        specs = zip(self.names, tf.nest.flatten(self.specs), strict=True)
        return _distinct_words([name + end for name, spec in specs for end in _suffixes(spec)])


def _as_declared(tensor: tf.Tensor, name: str) -> tf.Tensor:
    """Makes an input have the shape of its spec, or raise. A server's session checks no shape.

    JSON cannot show the axes after one of length 0, so they are put back: where the spec is
    [None, 2], the shape [0] becomes [0, 2].
    """
    if (declared := tensor.shape).rank is None:
        return tensor
    if declared.rank > 1:
        given = tf.raw_ops.Shape(input=tensor)  # `tf.shape` and `tf.size` would trust the spec
        missing = tf.constant([size or 0 for size in declared])[tf.raw_ops.Size(input=given) :]
        tensor = tf.reshape(tensor, tf.concat([given, missing], 0), f"{name}_with_all_axes")
    return tf.ensure_shape(tensor, declared, f"{name}_as_declared")


def _named_outputs(outputs: Any) -> Mapping[str, Any]:
    """Names the outputs as TensorFlow does those of a signature."""
    if isinstance(outputs, Mapping):
        return outputs
    if hasattr(outputs, "_asdict"):
        return dict(outputs._asdict())
    listed = outputs if isinstance(outputs, Sequence) else [outputs]
    return {f"output_{place}": output for place, output in enumerate(listed)}


def has_inner_nests(outputs: Any) -> bool:
    """Whether the outputs are nested more deeply than those of a signature may be."""
    return any(map(tf.nest.is_nested, _named_outputs(outputs).values()))


def _in_plain_tensors(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Splits nested, ragged and sparse outputs, which a server cannot fetch. Others keep names."""
    kinds = tf.RaggedTensor | tf.SparseTensor | Mapping | list | tuple
    composite = {name: output for name, output in outputs.items() if isinstance(output, kinds)}
    plain = {name: output for name, output in outputs.items() if name not in composite}
    for name in sorted(composite):
        for path, output in keras.tree.flatten_with_path(composite[name]):
            parts = tf.nest.flatten(output, expand_composites=True)
            for suffix, part in zip(_suffixes(tf.type_spec_from_value(output)), parts, strict=True):
                wanted = "_".join(map(str, [name, *path])) + suffix
                while wanted in plain:
                    wanted += "_"
                plain[wanted] = part
    return plain


def _is_reserved(name: str) -> bool:
    """Whether no Python parameter may have the name. TensorFlow makes one of each input."""
    return keyword.iskeyword(name.lower()) or name.lower() == "self"


def _as_word(name: str) -> str:
    """Returns the nearest name that a Python parameter may have."""
    word = re.sub(r"\W", "_", name, flags=re.ASCII)
    word = word if word[:1].isalpha() else f"input_{word}"
    return f"{word}_" if _is_reserved(word) else word


def _distinct_words(names: Sequence[str]) -> list[str]:
    """Turns names into words that differ in more than case. A name that is one has first claim."""
    words, taken = list(map(_as_word, names)), set()
    for place in sorted(range(len(names)), key=lambda place: words[place] != names[place]):
        while words[place].lower() in taken:
            words[place] += "_"
        taken.add(words[place].lower())
    return words


def _with_usable_name(spec: Any) -> Any:
    """Returns the spec, renamed only if no op or parameter may have its name."""
    name = getattr(spec, "name", None)
    of_an_op = r"[A-Za-z0-9.][\w./\\>-]*"
    if name is None or (re.fullmatch(of_an_op, name, re.ASCII) and not _is_reserved(name)):
        return spec
    return tf.TensorSpec.from_spec(spec, _as_word(name))


def _suffixes(spec: tf.TypeSpec) -> list[str]:
    """Returns what to append to a value's name for each of its plain tensors."""
    if isinstance(spec, tf.SparseTensorSpec):
        return ["_indices", "_values", "_dense_shape"]
    if not isinstance(spec, tf.RaggedTensorSpec) or not spec.ragged_rank:
        count = len(tf.nest.flatten(spec, expand_composites=True))
        return [""] if count == 1 else [f"_{part}" for part in range(count)]
    levels = [""] if spec.ragged_rank == 1 else [f"_{i}" for i in range(spec.ragged_rank)]
    return ["_values", *(f"_row_splits{level}" for level in levels)]


def _names(specs: Sequence[Any], function: Any, inputs: Sequence[Any] = ()) -> list[str]:
    """Names each input after its key in a dict, its spec, its `keras.Input` or its parameter."""
    parameters = list(inspect.signature(function).parameters)
    found, names = keras.tree.flatten_with_path(list(specs)), []
    for index, ((position, *path), spec) in enumerate(found):
        given = getattr(spec, "name", None) or (len(inputs) == len(found) and inputs[index].name)
        if not any(isinstance(step, str) for step in path):
            parameter = parameters[position] if position < len(parameters) else f"input_{position}"
            path = [given] if given else [parameter, *path]
        names.append("_".join(map(str, path)))
    # Keras keeps the order of an OrderedDict, and TensorFlow sorts it.
    return tf.nest.flatten(keras.tree.pack_sequence_as(list(specs), names))


def model_endpoint(model: keras.Model, signature: Sequence[Any] | None) -> Endpoint:
    """Returns the endpoint that calls the model, on the user's signature or the model's inputs."""
    inputs = symbolic_inputs(model)
    specs = signature or keras.tree.map_structure(_spec_of, [inputs])
    call = model.__call__
    if any(isinstance(spec, _COMPOSITE) for spec in keras.tree.flatten(specs)):
        call = lambda *arguments: model(*arguments, training=False)  # noqa: E731
    else:  # Keras's way, which would make every input dense
        specs = keras.tree.map_structure(as_tensor_spec, signature or export_signature(model))
    symbolic = [] if inputs is None else keras.tree.flatten(inputs)
    return Endpoint(call, specs, _names(specs, model.call, symbolic))


def _spec_of(tensor: keras.KerasTensor | None) -> tf.TypeSpec | None:
    if tensor is None:
        return None
    shape = [None, *tensor.shape[1:]]
    if form_of(tensor) == "ragged":
        return tf.RaggedTensorSpec(
            shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits_dtype or tf.int64
        )
    if form_of(tensor) == "sparse":
        return tf.SparseTensorSpec(shape, tensor.dtype)
    return tf.TensorSpec(shape, tensor.dtype, tensor.name)


def user_endpoints(functions: Mapping[str, Any] | None) -> dict[str, Endpoint]:
    """Checks the `endpoints` that a user gave to `export`, and returns them by name."""
    if not isinstance(functions, Mapping | None):
        raise TypeError(f"`endpoints` must be a dict of tf.functions. Received: {functions!r}")
    endpoints = {}
    for name, function in (functions or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name):
            raise ValueError(f"An endpoint's name must be a word like 'top_k'. Received: {name!r}")
        if name in _TAKEN or name.endswith("trainable_variables"):
            raise ValueError(f"The export uses the name '{name}' itself. Rename that endpoint.")
        if (specs := getattr(function, "input_signature", None)) is None:
            raise TypeError(
                f"Endpoint '{name}' must be a tf.function that has an `input_signature`, and not "
                f"a concrete function. Received: {function!r}"
            )
        endpoints[name] = Endpoint(function, specs, _names(specs, function.python_function))
    return endpoints
