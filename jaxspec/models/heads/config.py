"""What the published layouts of EAGLE-3, DFlash and their kin have in common."""

import dataclasses

import numpy as np

from jaxspec.models.checkpoints.checkpoint import Tensors
from jaxspec.models.checkpoints.config_keys import SIZE, Json, per_layer, read, section
from jaxspec.models.llama.config import LAYER_TYPES, SLIDING, LlamaConfig

# In the config of every head that `save_head` writes.
VERSION = "jaxspec_format_version"


def read_layers(saved: Json) -> LlamaConfig:
    """`speculators` nests these options, and gives layers of any family a sliding window."""
    own = (section(saved, "transformer_layer_config") or saved) | {"architectures": None}
    for key in own.keys() & {"rope_scaling", "rope_parameters"}:  # these place an image's tokens
        own[key] = {k: v for k, v in section(own, key).items() if not k.startswith("mrope_")}
    if not isinstance(types := own.get("layer_types"), list) or SLIDING not in types:
        return LlamaConfig.from_json(own, {})
    layers = LlamaConfig.from_json(own | {"layer_types": None, "sliding_window": None}, {})
    types = per_layer(own, "layer_types", layers.num_layers, *LAYER_TYPES)
    sliding = tuple(i for i in range(layers.num_layers) if types[i] == SLIDING)
    window = read(own, "sliding_window", SIZE)
    return dataclasses.replace(layers, window=window, sliding_layers=sliding)


def layers_to_json(layers: LlamaConfig) -> Json:
    saved = layers.to_json()
    if saved.pop("no_rope_layers", None):  # engines know a head with a window as a Llama
        saved["model_type"] = "llama"
    return saved


def read_draft_vocab(saved: Json, tensors: Tensors, vocab_size: int) -> tuple[int | None, Tensors]:
    """The size of the head's own output layer, or None if it borrows the target's.

    Also gives the tensors, with `d2t` just where that layer needs it.
    """
    size = read(saved, "draft_vocab_size", SIZE, None)
    tensors = {name: get for name, get in tensors.items() if name != "t2d"}
    if size not in (None, vocab_size):
        return size, tensors
    if "lm_head.weight" in tensors:
        return vocab_size, {"d2t": lambda: np.zeros(vocab_size, np.int32)} | tensors
    if "d2t" in tensors and not tensors["d2t"]().any():
        del tensors["d2t"]
    return None, tensors
