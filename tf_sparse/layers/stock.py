"""What our layers do with the options and the files of `keras.layers.Embedding`."""

from typing import Any, NoReturn

import keras

from tf_sparse.compat import call_stack
from tf_sparse.compat.keras import stores
from tf_sparse.compat.keras.hooks import LayerHooks
from tf_sparse.compat.keras.models import all_layers
from tf_sparse.tables.keras_store import Store

_REMEDY = (
    "Load the file into the model that wrote it, and then: "
    "tf_sparse.save_checkpoint(old_model, folder); "
    "tf_sparse.load_checkpoint(model, folder, optimizer=False)"
)
_NO_LORA = (
    "does not support `lora_rank` or any other use of LoRA. Train the table itself, which costs "
    "only a batch's rows, or freeze it and add a narrow table and a Dense layer beside it."
)
_NO_QUANTIZATION = (
    "does not support Keras's quantization (`quantization_config`, `quantize`). Train with "
    'table_dtype="bfloat16", or serve with tf_sparse.export(model, path, table_dtype="int8").'
)
_FLOATS = ("float32", "float64", "float16", "bfloat16")


def _without_stock_options(options: dict[str, Any], kind: str) -> dict[str, Any]:
    """Drops the options that only Keras's layer has, and raises if one of them is in use."""
    options = dict(options)
    options.pop("input_length", None)  # which Keras's layer ignores too
    options.pop("lora_alpha", None)
    for option, cause in (("lora_rank", _NO_LORA), ("quantization_config", _NO_QUANTIZATION)):
        if options.pop(option, None):
            raise ValueError(f"{kind} {cause}")
    return options


class StockOptions(LayerHooks):
    """A layer that accepts the defaults of the stock layer's options, and refuses other values."""

    def __init__(self, **kwargs: Any) -> None:
        kind = type(self).__name__
        super().__init__(**_without_stock_options(kwargs, kind))
        if self.quantization_mode is not None:
            raise ValueError(
                f"{kind} {_NO_QUANTIZATION} Received: dtype={self.dtype_policy.name!r}"
            )
        if self.variable_dtype not in _FLOATS:
            raise ValueError(
                f"The `dtype` of layer '{self.name}' is that of its rows, not of its ids, and must "
                f"be one of {list(_FLOATS)}. For complex numbers, double `output_dim` and pass the "
                f"halves to tf.complex. Received: dtype={self.variable_dtype!r}"
            )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        """Makes the layer from its config, or from a `keras.layers.Embedding`'s that it fits."""
        return super().from_config(_without_stock_options(config, cls.__name__))

    def enable_lora(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises, because LoRA is not supported."""
        raise ValueError(f"Layer '{self.name}' {_NO_LORA}")

    def quantize(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises the error for which `Model.quantize` skips a layer, and reports it."""
        raise NotImplementedError(f"Layer '{self.name}' {_NO_QUANTIZATION}")


def our_or_stock_entry(store: Store, layer: keras.Layer) -> Store:
    """Returns the layer's entry in a file, or else that of the stock layer which it has replaced.

    Keras files a layer under its class and its number among those, as "layers/embedding_1". So a
    stock layer's entry is ours only if no stock layer is left, and none of ours was saved.
    """
    entry = stores.Entry(store, type(layer))
    if not entry.is_missing_but_saved_as(keras.layers.Embedding):
        return store
    models = list(call_stack.calling_models())
    siblings = [other for model in models for other in all_layers(model)]
    kinds = keras.layers.Embedding | type(layer)
    tables = {type(other) for other in siblings if isinstance(other, kinds)}
    if entry.has_saved_siblings() or tables - {type(layer)}:
        raise ValueError(
            f"The file has keras.layers.Embedding in place of '{layer.name}', but only some of the "
            f"model's have been replaced, so Keras cannot tell which table is whose. {_REMEDY}"
        )
    return entry.saved_as(keras.layers.Embedding)
