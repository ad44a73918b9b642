"""Rotary position embeddings (Su et al., 2021), with linear, Llama 3's and YaRN's scaling.

YaRN is from Peng et al., 2023.
"""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import POSITIVE, SIZE, TEXT, Json, read, section
from jaxspec.ops import norm
from jaxspec.ops.attention import kv_cache

_STRETCH = "factor", "original_max_position_embeddings"
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": (*_STRETCH, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_STRETCH, "beta_fast", "beta_slow", "attention_factor"),
}
_FIXED = {"partial_rotary_factor": 1, "truncate": True}
_NEEDED = "rope_theta", "low_freq_factor", "high_freq_factor"  # for the rest, null is the default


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
    def from_config(cls, config: Json, max_length: int) -> "Rope":
        """Reads `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
        scaling, parameters = section(config, "rope_scaling"), section(config, "rope_parameters")
        # As in transformers: nested keys win, except for the original length.
        given = _subset(config, "rope_theta", "partial_rotary_factor")
        given |= {k: v for k, v in (scaling or parameters).items() if v is not None or k in _NEEDED}
        given |= _subset(config, "original_max_position_embeddings")
        given.setdefault("rope_type", given.pop("type", "default"))
        given.setdefault("original_max_position_embeddings", max_length)
        known = {field.name for field in dataclasses.fields(cls)}
        kinds = {"rope_type": TEXT, "original_max_position_embeddings": SIZE}
        rope = cls(**{k: read(given, k, kinds.get(k, POSITIVE)) for k in given if k in known})
        if rope.rope_type == "yarn" and "attn_factor" in given:
            rope = rope._scaled(read(given, "attn_factor", POSITIVE))
            del given["attn_factor"]
        for name in sorted(given.keys() - known):
            if given[name] not in (None, _FIXED.get(name)):
                raise CheckpointError(f"the RoPE option {name}={given[name]!r} is not supported")
        if rope.rope_type != "default" and "factor" not in given:
            raise CheckpointError(f"rope_type {rope.rope_type!r} needs a factor")
        if parameters.get("rope_theta", rope.rope_theta) != rope.rope_theta:
            raise CheckpointError(
                "rope_scaling would replace rope_parameters and lose its rope_theta; "
                "put the scaling in rope_parameters"
            )
        return rope

    def _scaled(self, attn_factor: float) -> "Rope":
        """`attn_factor` multiplies YaRN's default gain, where `attention_factor` replaces it."""
        gain = attn_factor * dataclasses.replace(self, attention_factor=None).gain
        if self.attention_factor is None:
            return dataclasses.replace(self, attention_factor=gain)
        if attn_factor != 1 and not math.isclose(gain, self.attention_factor, rel_tol=1e-3):
            raise CheckpointError(
                f"the RoPE option attn_factor={attn_factor} gives a gain of {gain:.4f}, and "
                f"attention_factor is {self.attention_factor}; remove one of them"
            )
        return self

    def to_json(self) -> Json:
        names = "rope_type", "rope_theta", *_KINDS[self.rope_type]
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " pairs"]:
        pairs = np.arange(head_dim // 2)
        base = self.rope_theta ** (-2 * pairs / head_dim)
        original = self.original_max_position_embeddings
        # `slowed` is 0 for a pair that keeps its frequency, and 1 to divide it by `factor`.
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

    def turns(self, positions: Int[Array, " T"], width: int) -> norm.Turns:
        """The cosine and the sine of each pair's angle, times the gain."""
        angles = positions[:, None].astype(jnp.float32) * self.frequencies(width)[None]
        return self.gain * jnp.cos(angles), self.gain * jnp.sin(angles)

    def rotate(
        self, x: Float[Array, "T heads D"], positions: Int[Array, " T"]
    ) -> Float[Array, "T heads D"]:
        """Pairs channel i with channel i + D/2."""
        return kv_cache.rotate(x, *self.turns(positions, x.shape[-1]))

    def rotate_last_pairs(
        self, x: Float[Array, "T heads D"], positions: Int[Array, " T"], width: int
    ) -> Float[Array, "T heads D"]:
        """Interleaved (GPT-J) RoPE on the last `width` channels."""
        return norm.rotate_last_pairs(x, self.turns(positions, width))


def _subset(config: Json, *keys: str) -> Json:
    return {key: config[key] for key in keys if key in config}
