"""Rotary position embeddings, and the ways that checkpoints stretch them."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxspec.models.checkpoint import CheckpointError

_STRETCH = "factor", "original_max_position_embeddings"
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_STRETCH, "beta_fast", "beta_slow", "attention_factor"),
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary parameters, under the names that transformers gives them."""

    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        if self.rope_type not in _KINDS:
            raise CheckpointError(
                f"rope_type {self.rope_type!r} is not supported; use one of {', '.join(_KINDS)}"
            )

    @classmethod
    def from_config(cls, config: dict[str, Any], max_length: int) -> "Rope":
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        given = {
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor"),
            **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
        }
        given = {name: value for name, value in given.items() if value is not None}
        given.setdefault("rope_type", given.pop("type", "default"))
        given.setdefault("original_max_position_embeddings", max_length)
        known = {field.name for field in dataclasses.fields(cls)}
        rope = cls(**{name: given[name] for name in given.keys() & known})
        for name in sorted(given.keys() - known):
            if (name, given[name]) not in (("partial_rotary_factor", 1), ("truncate", True)):
                raise CheckpointError(f"the RoPE option {name}={given[name]!r} is not supported")
        if rope.rope_type != "default" and "factor" not in given:
            raise CheckpointError(f"rope_type {rope.rope_type!r} needs a factor")
        return rope

    def to_json(self) -> dict[str, Any]:
        names = "rope_type", "rope_theta", *_KINDS[self.rope_type]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " pairs"]:
        pairs = np.arange(head_dim // 2)
        base = self.rope_theta ** (-2 * pairs / head_dim)
        original = self.original_max_position_embeddings
        # How far each pair moves from its own frequency to that over `factor`.
        if self.rope_type == "llama3":
            turns = original * base / (2 * math.pi)
            slowed = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1, 0))
        elif self.rope_type == "yarn":
            fast, slow = (
                head_dim / 2 * math.log(original / (2 * math.pi * turns), self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
            slowed = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
        else:
            slowed = np.full(len(pairs), float(self.rope_type == "linear"))
        return (base * (1 - slowed + slowed / self.factor)).astype(np.float32)

    @property
    def gain(self) -> float:
        if self.rope_type != "yarn":
            return 1.0
        return self.attention_factor or 1 + 0.1 * math.log(max(self.factor, 1))

    def rotate(
        self, x: Float[Array, "T heads D"], positions: Int[Array, " T"]
    ) -> Float[Array, "T heads D"]:
        """Turns channels i and i + D/2 together."""
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate(self._turn(a, b, positions), axis=-1).astype(x.dtype)

    def rotate_last_pairs(
        self, x: Float[Array, "T heads D"], positions: Int[Array, " T"], width: int
    ) -> Float[Array, "T heads D"]:
        """Turns neighbours together, in the last `width` channels."""
        kept, pairs = x[..., :-width], x[..., -width:].reshape(*x.shape[:2], -1, 2)
        turned = jnp.stack(self._turn(pairs[..., 0], pairs[..., 1], positions), axis=-1)
        return jnp.concatenate([kept, turned.reshape(*x.shape[:2], -1).astype(x.dtype)], axis=-1)

    def _turn(self, a: Array, b: Array, positions: Int[Array, " T"]) -> list[Array]:
        angles = positions[:, None, None].astype(jnp.float32) * self.frequencies(2 * a.shape[-1])
        cos, sin = self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)
        return [a * cos - b * sin, a * sin + b * cos]
