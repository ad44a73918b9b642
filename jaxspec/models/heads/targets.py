"""What a head reads off its target, which is a built-in model or an adapted one."""

import math
from typing import Any

from jaxspec.adapters.hidden_states import Sizes
from jaxspec.models.llama.config import LlamaConfig

_HEAD_DIM = 64
_LONGEST = 2**20


def check_embeddings(target: Any) -> None:
    if "embeddings" not in dir(target):  # a model of shapes alone cannot give them
        raise TypeError(
            f"a head borrows its target's embedding, and a {type(target).__name__} shows none. "
            "Use a model from models.load, or adapters.with_embeddings."
        )


def takes_llama_layers(target: Any) -> bool:
    return isinstance(target.config, LlamaConfig | Sizes)


def llama_config(target: Any) -> LlamaConfig:
    """The target's own or, for an adapted one, that of a usual Llama of its width and depth."""
    if not isinstance(sizes := target.config, Sizes):
        return sizes
    width, heads = sizes.hidden_size, math.ceil(sizes.hidden_size / _HEAD_DIM)
    head_dim, inner = 2 * math.ceil(width / heads / 2), 8 * math.ceil(width / 3)
    shapes = sizes.vocab_size, width, inner, sizes.num_layers, heads, heads, head_dim
    return LlamaConfig(*shapes, max_length=sizes.max_length or _LONGEST)
