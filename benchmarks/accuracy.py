"""What each narrow format costs: the KL divergence from the unquantised model, on real text."""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from benchmarks.smollm import TARGET
from jaxspec import models

# Each is given `models.load`, with the source filled in.
FORMATS: dict[str, Callable[[Callable[..., Any]], Any]] = {
    "Unquantised": lambda load: load(),
    "FP8": lambda load: load(quantize="fp8"),
    "FP8, with activations": lambda load: load(quantize="fp8", activations=True),
    "4 bits, in groups of 32": lambda load: models.quantize(load(), "int4", group_size=32),
    "4 bits, in groups of 64": lambda load: load(quantize="int4"),
    "FP8 cache": lambda load: load(kv_dtype="fp8"),
}


def passages(source: str, count: int, length: int) -> Int[np.ndarray, "count length"]:
    """The starts of the longest topics of Python's reference manual, which ships with Python."""
    texts = sorted(set(topics.values()), key=len, reverse=True)[:count]
    encoded = list(map(models.load_tokenizer(source).encode, texts))
    if len(encoded) < count or len(encoded[-1]) < length:
        raise ValueError(f"the manual lacks {count} topics of {length} tokens")
    return np.array([tokens[:length] for tokens in encoded])


def log_probs(model: Any, texts: Int[np.ndarray, "N T"]) -> Float[np.ndarray, "N T vocab"]:
    run = jax.jit(lambda model, tokens: jax.nn.log_softmax(model(tokens).astype("float32")))
    return np.stack([run(model, tokens) for tokens in texts])


def rows(
    load: Callable[..., Any], texts: Int[np.ndarray, "N T"], names: list[str]
) -> Iterator[tuple[str, float, float, float]]:
    """Each format's mean KL from the first, the share of equal top tokens, and its perplexity."""
    reference = None
    for name in names:
        own = log_probs(FORMATS[name](load), texts)
        reference = own if reference is None else reference
        divergence = np.sum(np.exp(reference) * (reference - own), axis=-1).mean()
        agreement = np.mean(own.argmax(-1) == reference.argmax(-1))
        perplexity = np.exp(-np.take_along_axis(own[:, :-1], texts[:, 1:, None], -1).mean())
        yield name, float(divergence), float(agreement), float(perplexity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TARGET)
    parser.add_argument("--passages", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512, help="in each passage")
    parser.add_argument("--only", default="", help="a pattern for the formats' names")
    options = parser.parse_args()
    texts, (unquantised, *narrow) = (
        passages(options.model, options.passages, options.tokens),
        FORMATS,
    )
    names = [unquantised, *(name for name in narrow if re.search(options.only, name))]
    print("| Format | KL, in nats | Same top token | Perplexity |\n|---|---|---|---|")
    for row in rows(functools.partial(models.load, options.model), texts, names):
        print("| {} | {:.4f} | {:.1%} | {:.2f} |".format(*row), flush=True)


if __name__ == "__main__":
    main()
