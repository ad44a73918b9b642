"""Steps of `generate` at batch 1 on a GPU, with random bfloat16 weights shaped like Qwen3.5-27B.

The limit is the time to read the weights, and to read and write the recurrent state, once.
"""

import json

import jax
import numpy as np

import jaxspec
from benchmarks import published
from benchmarks.synthetic import random_weights
from benchmarks.timing import ceilings
from jaxspec.utils.devices import bytes_of

PROMPT, NEW_TOKENS = 256, 64


def step_ms(target: jaxspec.Model, drafter: jaxspec.Drafter | None) -> float:
    """The first call compiles."""
    for seed in range(2):
        prompt = np.random.default_rng(seed).integers(target.vocab_size, size=PROMPT)
        result = jaxspec.generate(
            jax.random.key(seed), target, drafter, prompt, max_new_tokens=NEW_TOKENS
        )
    if len(result.tokens) != NEW_TOKENS or result.status:
        raise AssertionError("the sequence ended early")
    return 1e3 * result.seconds / result.num_steps


def main() -> None:
    rate, (shapes, _) = ceilings()[0], published.shapes_of(published.QWEN35_27B)
    print(f"{jax.devices()[0].device_kind}: copies {rate / 1e6:.2f} TB/s")
    target, config = jax.tree.structure(shapes).unflatten(random_weights(shapes)), shapes.config
    state = 4 * len(config.linear_layers) * config.value_heads * config.key_dim * config.value_dim
    limit = (bytes_of(target) - bytes_of(target.embed_tokens) + 2 * state) / rate / 1e3
    plain, five = step_ms(target, None), step_ms(target, jaxspec.NGramDrafter(4))
    figures = {"limit_ms": limit, "plain_ms": plain, "share_of_limit": limit / plain}
    figures |= {"five_tokens_ms": five, "five_over_one": five / plain}
    print(json.dumps({key: round(x, 3) for key, x in figures.items()}))


if __name__ == "__main__":
    main()
