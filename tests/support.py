"""Oracles, statistics and helpers that the tests share."""

import functools
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import scipy.stats

HAS_GPU = jax.default_backend() == "gpu"
ROOT = Path(__file__).parent.parent

# For a test that compares with XLA, which it would be pointless to run on XLA.
each_kernel = pytest.mark.parametrize("implementation", ["interpret", "triton"], indirect=True)
# For a test whose kernels others already run in Triton's interpreter.
emulation_is_slow = pytest.mark.parametrize(
    "implementation",
    ["xla", "interpret", pytest.param("triton", marks=[] if HAS_GPU else [pytest.mark.slow])],
    indirect=True,
)


def slow(*values):
    """A test's case that repeats another."""
    return pytest.param(*values, marks=pytest.mark.slow)


def logits_of(probs):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(probs, np.float32))


def expected_probs(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Temperature and filters in float64, straight from their definitions."""
    logits = np.asarray(logits).astype(np.float64)
    if temperature == 0:
        return np.eye(1, len(logits), np.argmax(logits))[0]
    probs = np.exp((logits - logits.max()) / temperature)
    ascending = np.argsort(logits)
    first_larger = np.searchsorted(logits[ascending], logits, side="right")
    if top_k:
        probs *= len(logits) - first_larger < top_k
    if top_p < 1:
        mass_from = np.append(np.cumsum(probs[ascending][::-1])[::-1], 0) / probs.sum()
        probs *= (mass_from[first_larger] < top_p) | (logits == logits.max())
    probs *= probs >= min_p * probs.max()
    return probs / probs.sum()


def reference_outcomes(method, parents, drafts, target_probs, draft_probs):
    """Calls the reference of that name with the arguments that it takes."""
    # conftest.py imports this module before it hooks jaxspec's imports.
    from jaxspec.ops.verification import reference

    function = getattr(reference, method)
    given = {"drafts": drafts, "target_probs": target_probs, "draft_probs": draft_probs}
    given = jax.tree.map(jax.numpy.asarray, given) | {"parents": parents}
    return function(*(given[name] for name in inspect.signature(function).parameters))


def trials(function, implementation, *arguments, count=4000, **options):
    """Maps `function(key, implementation, *arguments, **options)` over `count` keys.

    Triton's interpreter is too slow for statistics. It must instead equal the XLA path key
    for key on the first few, and the XLA path supplies the rest.
    """
    keys = jax.random.split(jax.random.key(0), count)

    def run(keys, implementation):
        static = function, implementation, tuple(options.items())
        parts = [
            _over_keys(static, keys[i : i + 4000], arguments) for i in range(0, len(keys), 4000)
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    if not is_emulated(implementation):
        return run(keys, implementation)
    results = run(keys, "xla")
    chex.assert_trees_all_equal(run(keys[:6], "triton"), jax.tree.map(lambda x: x[:6], results))
    return results


def is_emulated(implementation):
    return implementation == "triton" and not HAS_GPU


@functools.partial(jax.jit, static_argnums=0)
def _over_keys(static, keys, arguments):
    function, implementation, options = static
    return jax.vmap(lambda key: function(key, implementation, *arguments, **dict(options)))(keys)


def assert_distributed(samples, probs):
    """A chi-squared test that a right sampler fails once in 100,000 seeds."""
    probs = np.asarray(probs, np.float64)
    counts = np.bincount(samples, minlength=len(probs))
    assert len(counts) == len(probs), "a sample is outside the vocabulary"
    assert not counts[probs == 0].any(), "a sample has probability zero"
    expected = probs / probs.sum() * len(samples)
    # Rare outcomes are pooled with the rarest common one.
    bins = np.where(
        expected >= 5, np.arange(len(probs)), np.where(expected >= 5, expected, np.inf).argmin()
    )
    counts, expected = (np.bincount(bins, values)[np.unique(bins)] for values in (counts, expected))
    if len(counts) > 1:
        assert scipy.stats.chisquare(counts, expected).pvalue > 1e-5, (counts, expected)


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def python(*arguments, **environment):
    """Runs a fresh interpreter, in which Triton compiles and does not interpret."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
        timeout=3000,
        env=inherited | environment,
    )
