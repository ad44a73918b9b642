"""Saves a tiny head of each kind, with the draft logits it gives, in the folder that is named.

`fixtures/saved_heads/v1` was recorded by released versions, and stands for heads that users have
saved. Never record a version again; a new format gets a new folder.
"""

import sys
import types
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from jaxspec import Sampling, init, models, training

FIXTURES = Path(__file__).parent / "fixtures"
KEY, GREEDY = jax.random.key(0), Sampling(0.0)
HEADS = {
    "eagle3": ("eagle3", "qwen3"),
    "dflash": ("dflash", "qwen3"),
    "dspark": ("dspark", "qwen3"),
    "mtp": ("mtp", "qwen3"),
    "deepseek_mtp": ("mtp", "deepseek_v4"),
}


@jax.jit
def draft_logits(target, drafter, prompt):
    state = init(KEY, target, drafter, prompt, max_new_tokens=8, sampling=GREEDY)
    return drafter.propose(KEY, state.drafter, state.tokens, state.length, GREEDY)[0].logits


if __name__ == "__main__":
    random = np.random.default_rng(0)
    prompt = random.integers(48, size=12, dtype=np.int32)
    for name, (kind, family) in HEADS.items():
        target = models.load(FIXTURES / family, fp8=False)
        head = training.new_head(KEY, kind, target, types.SimpleNamespace(tokens=prompt))
        # Norms start equal, which would hide a swap of two.
        for _, node in nnx.iter_graph(head):
            if isinstance(node, nnx.Param):
                node[...] += random.normal(0, 0.2, node.shape).astype(np.float32)
        models.save_head(head, folder := Path(sys.argv[1]) / name)
        logits = draft_logits(target, head.drafter(target, 3), prompt)
        np.savez(folder / "expected.npz", target=family, prompt=prompt, logits=logits)
