"""A speculative step of GLM-5.2 and V4-Flash on a GPU: real widths, random weights, few layers.

The limit is the time to read each pass's dense weights and the experts that its tokens chose. It
leaves out the caches, which sequences that share a prompt mostly share.
"""

import argparse
import json
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

import jaxspec
from benchmarks import published
from benchmarks.synthetic import random_weights
from benchmarks.timing import ceilings
from jaxspec.models.experts import Experts
from jaxspec.utils.devices import bytes_of
from jaxspec.utils.vmap import over_rows

CONTEXT, DRAFTS, NEW_TOKENS, BATCHES = 2**15, 3, 48, (1, 16)
# As many layers as fit, beside the head, in the 60 GB that JAX takes of an H100.
MODELS = {
    "GLM-5.2": published.first_layers(published.GLM_52, 7),
    "V4-Flash": published.first_layers(published.V4_FLASH, 14),
}
_experts_read: list[int] = []


class CountingRouter(nnx.Module):
    """Notes how many different experts each pass of a step chooses."""

    def __init__(self, router: Any) -> None:
        self.router, self.config = router, router.config

    def __call__(self, x: Array, tokens: Array | None) -> tuple[Array, Array]:
        def note(_: None, chosen: Array) -> Array:
            jax.debug.callback(lambda ids: _experts_read.append(len(np.unique(ids))), chosen)
            return chosen

        chosen, shares = self.router(x, tokens)
        return chosen if len(x) > DRAFTS + 1 else over_rows(note, None, chosen), shares


def random_modules(config: dict[str, Any]) -> list[Any]:
    shapes = published.shapes_of(config)
    weights = random_weights(shapes, shapes[0].config.experts.count)
    return list(jax.tree.structure(shapes).unflatten(weights))


def run(target: Any, head: Any, batch: int) -> tuple[float, int]:
    prompt = np.random.default_rng(0).integers(target.vocab_size, size=CONTEXT)
    options = {"max_new_tokens": NEW_TOKENS, "stop_tokens": [], "n": batch, "batch_size": batch}
    drafter = head.drafter(target, DRAFTS)
    results = jax.tree.leaves(
        jaxspec.generate(jax.random.key(0), target, drafter, prompt, **options)
    )
    if any(len(result.tokens) != NEW_TOKENS or result.status for result in results):
        raise AssertionError("a sequence ended early")
    return results[0].seconds, max(result.num_steps for result in results)


def counting(target: Any, head: Any) -> tuple[Any, Any]:
    counted = nnx.clone((target, head))
    for mixture in _mixtures(counted):
        mixture.gate = CountingRouter(mixture.gate)
    return counted


def measure(target: Any, head: Any, batch: int, rate: float) -> dict[str, float]:
    run(target, head, batch)  # compiles
    seconds, num_steps = run(target, head, batch)
    _experts_read.clear()
    # This text may part from the timed one at a near-tie, so it has its own number of steps.
    _, num_counted = run(*counting(target, head), batch)
    jax.effects_barrier()

    def dense_bytes(module: Any) -> int:
        return bytes_of(module) - sum(bytes_of(each.experts) for each in _mixtures(module))

    expert = bytes_of(_mixtures(head)[0].experts) / target.config.experts.count
    dense = dense_bytes(target) - bytes_of(target.embed_tokens)
    dense += DRAFTS * (dense_bytes(head) + bytes_of(target.embeddings.output_weight))
    limit = (dense + expert * sum(_experts_read) / num_counted) / rate / 1e3
    step = 1e3 * seconds / num_steps
    figures = {"step_ms": step, "limit_ms": limit, "share_of_limit": limit / step}
    return figures | {"experts_per_pass": float(np.mean(_experts_read))}


def _mixtures(modules: Any) -> list[Experts]:
    return [node for _, node in nnx.iter_graph(modules) if isinstance(node, Experts)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    name, rate = parser.parse_args().model, ceilings()[0]
    print(f"{jax.devices()[0].device_kind}: copies {rate / 1e6:.2f} TB/s")
    modules = random_modules(MODELS[name])
    for batch in BATCHES:
        figures = {key: round(x, 3) for key, x in measure(*modules, batch, rate).items()}
        print(json.dumps({"model": name, "batch": batch, **figures}), flush=True)


if __name__ == "__main__":
    main()
