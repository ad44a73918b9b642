"""What a model can hold and take back, and the errors for asking more of it."""

import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from jax.typing import ArrayLike

from jaxspec.protocols import Model, TreeModel, traits
from jaxspec.utils import checks


def check_model(role: str, model: Any) -> None:
    if isinstance(model, str | os.PathLike):
        raise TypeError(f"the {role} must be a model; got the name {model!r}. Use models.load.")
    if missing := traits(model).lacks:
        raise TypeError(
            f"the {role} must be a jaxspec.Model; got a {type(model).__name__}, which lacks "
            f"`{missing[0]}`. Wrap your own module with jaxspec.adapters."
        )


def fitting_capacity(model: Model, wanted: int) -> int:
    return wanted if model.max_length is None else min(wanted, model.max_length)


def check_capacity(target: Model, capacity: int | None, prompt_size: int) -> int:
    capacity = checks.count("capacity", capacity, 1)
    if capacity != fitting_capacity(target, capacity):
        raise ValueError(
            f"capacity must be at most the target's {target.max_length}; got {capacity}"
        )
    if not 0 < prompt_size <= capacity:
        raise ValueError(f"prompt must have from 1 to {capacity} tokens; got {prompt_size}")
    return capacity


def check_prompt(
    name: str, prompt: ArrayLike | Sequence[int], vocab_size: int, max_length: int | None
) -> np.ndarray:
    ids = checks.token_ids(name, prompt, vocab_size)
    if max_length is not None and len(ids) >= max_length:
        raise ValueError(
            f"{name} is too long: it has {len(ids)} tokens, and the target holds "
            f"{max_length}, output included"
        )
    return ids


def check_trees(role: str, model: Model) -> TreeModel:
    if not traits(model).reads_trees:
        raise ValueError(
            f"the {role}, a {type(model).__name__}, cannot read trees; "
            "draft a chain, or see an adapter's `trees` and jaxspec.protocols.TreeModel"
        )
    return cast(TreeModel, model)


def check_rollback(role: str, model: Model, needed: int) -> None:
    if model.max_rollback is not None and model.max_rollback < needed:
        raise ValueError(
            f"the {role} must roll back {needed} tokens, but its max_rollback is "
            f"{model.max_rollback}; draft fewer tokens"
        )
