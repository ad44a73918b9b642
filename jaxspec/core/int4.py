"""How 4-bit integers, their scales and their zero points are stored.

A code q stands for (q - zero point) * scale.
"""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, UInt, UInt8, UInt32

RUN = 32  # codes that are shuffled among four words


def nibbles(words: UInt32[Array, "*rows n"]) -> UInt8[Array, "*rows 8*n"]:
    """In plain order, from the lowest of each word."""
    shifts = lax.broadcasted_iota(jnp.uint32, (1,) * words.ndim + (8,), words.ndim) * 4
    return (words[..., None] >> shifts & 15).astype(jnp.uint8).reshape(*words.shape[:-1], -1)


def pack(codes: UInt8[Array, "*rows 8*n"]) -> UInt32[Array, "*rows n"]:
    """Gives each word the codes that one thread feeds to a matrix instruction.

    Code 8p + 2w + h of a run is nibble p of half h of its word w.
    """
    runs = codes.reshape(-1, 4, 4, 2).transpose(0, 2, 3, 1).reshape(-1, 8).astype(jnp.uint32)
    words = jnp.sum(runs << 4 * jnp.arange(8, dtype=jnp.uint32)[None], axis=1, dtype=jnp.uint32)
    return words.reshape(*codes.shape[:-1], -1)


def unpack(words: UInt32[Array, "*rows n"]) -> UInt8[Array, "*rows 8*n"]:
    runs = nibbles(words).reshape(-1, 4, 2, 4).transpose(0, 3, 1, 2)
    return runs.reshape(*words.shape[:-1], -1)


def join(scales: Float[Array, "*n"], zeros: UInt[Array, "*n"]) -> UInt32[Array, "*n"]:
    """One load gives both: the zero point takes a float32's last four bits.

    A scale that came from 16 bits has nothing there.
    """
    return scales.astype(jnp.float32).view(jnp.uint32) >> 4 << 4 | zeros.astype(jnp.uint32)


def split(words: UInt32[Array, "*n"]) -> tuple[Float[Array, "*n"], UInt32[Array, "*n"]]:
    return lax.bitcast_convert_type(words & jnp.uint32(0xFFFFFFF0), jnp.float32), words & 15
