"""Lets `DistEmbedding` take over what `keras.layers.Embedding` has stored."""

from typing import Any

import keras

from tf_sparse.internals import call_stack, stores
from tf_sparse.internals.models import all_layers
from tf_sparse.storage.keras_store import Store

_REMEDY = (
    "Load the file into the model that wrote it, and then: "
    "tf_sparse.save_checkpoint(old_model, folder); "
    "tf_sparse.load_checkpoint(model, folder, optimizer=False)"
)


def without_stock_options(config: dict[str, Any]) -> dict[str, Any]:
    config = dict(config)
    config.pop("lora_alpha", None)
    for option in ("lora_rank", "quantization_config"):
        if config.pop(option, None):
            raise ValueError(
                f"DistEmbedding does not support `{option}`. Take it out of the config."
            )
    return config


def own_or_stock_entry(store: Store, layer: keras.Layer) -> Store:
    """Keras files a layer under its class and its number among those, as "layers/embedding_1".

    So a stock layer's entry is ours only if no stock layer is left, and none of ours was saved.
    """
    entry = stores.Entry(store, type(layer))
    if not entry.is_missing_but_saved_as(keras.layers.Embedding):
        return store
    models = list(call_stack.calling_models())
    siblings = [own for model in models for own in all_layers(model)]
    tables = {
        type(own) for own in siblings if isinstance(own, keras.layers.Embedding | type(layer))
    }
    if entry.has_saved_siblings() or tables - {type(layer)}:
        raise ValueError(
            f"The file has keras.layers.Embedding in place of '{layer.name}', but only some of the "
            f"model's have been replaced, so Keras cannot tell which table is whose. {_REMEDY}"
        )
    return entry.saved_as(keras.layers.Embedding)
