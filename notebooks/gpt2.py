"""GPT-2 (Radford et al., 2019) in Flax NNX, with a cache. It knows nothing of jaxspec."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, rngs=rngs),
            c_proj=nnx.Linear(width, width, rngs=rngs),
        )
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs),
            c_proj=nnx.Linear(4 * width, width, rngs=rngs),
        )

    def __call__(self, x, cache, start, mask):
        q, *new = self.attn.c_attn(self.ln_1(x)).reshape(len(x), 3, -1, 64).transpose(1, 2, 0, 3)
        rows = start + jnp.arange(len(x))
        keys, values = (old.at[:, rows].set(each) for old, each in zip(cache, new, strict=True))
        mixed = jax.nn.softmax(q @ keys.mT / 8, where=mask) @ values
        x += self.attn.c_proj(mixed.transpose(1, 0, 2).reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x)))), (keys, values)


class GPT2(nnx.Module):
    def __init__(self, config, rngs):
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List([Block(width, rngs) for _ in range(config["n_layer"])])
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def init_cache(self, capacity):
        shape = self.wte.features // 64, capacity, 64
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in self.h]

    def __call__(self, cache, tokens, start, positions, mask):
        """The logits, the cache with these tokens written from `start`, and the hidden states."""
        x, hidden, written = self.wte(tokens) + self.wpe(positions), [], []
        for block, own in zip(self.h, cache, strict=True):
            hidden.append(x)
            x, own = block(x, own, start, mask)
            written.append(own)
        return self.read_out(x), written, [*hidden, self.ln_f(x)]

    def read_out(self, x):
        return jnp.einsum("td,vd->tv", self.ln_f(x), self.wte.embedding[...])


def load(name):
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    stored = {key.removeprefix("transformer."): tensor for key, tensor in stored.items()}

    def fill(path, _):
        *module, kind, _ = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
        return stored[".".join([*module, "bias" if kind == "bias" else "weight"])]

    return jax.tree.map_with_path(fill, nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))
