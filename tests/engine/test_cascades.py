"""Shared pages are read once, and the results are those of reading them for each sequence."""

import types

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxspec import ModelDrafter, TopKTree, generate, models
from jaxspec.engine import batch, cascades
from jaxspec.engine.cascades import cascade_for
from tests.support import slow

KEY = jax.random.key(0)


@given(
    st.lists(st.lists(st.integers(0, 2), max_size=12), min_size=2, max_size=70), st.integers(1, 40)
)
def test_spans_tile_each_prefix_with_pages_that_its_sequences_have_in_common(paths, stretch):
    pages = {}
    tables = [
        [
            pages.setdefault((*path[: at // stretch + 1], at), len(pages))
            for at in range(len(path) * stretch)
        ]
        + [-1 - row]
        for row, path in enumerate(paths)
    ]
    spans, ends = cascade_for(tables)
    found = np.zeros_like(ends)
    for first, count, low, high, part in zip(*spans[1:], strict=True):
        for row in (rows := spans.order[first : first + count]):
            assert tables[row][: high // 64] == tables[rows[0]][: high // 64]
            assert (low, found[row, part]) == (ends[row, part - 1] if part else 0, 0)
            found[row, part] = high
    np.testing.assert_array_equal(found, ends)
    assert not np.any((ends[:, :-1] == 0) & (ends[:, 1:] > 0))


def test_groups_after_one_system_prompt_read_every_shared_page_once():
    tables = [
        [*range(30), *range(100 * g, 100 * g + 20), -i] for g in range(1, 33) for i in range(8)
    ]
    tables = [[*table[:-1], -1 - row] for row, table in enumerate(tables)]
    spans, ends = cascade_for(tables)
    assert set(ends.max(axis=1)) == {50 * 64}
    assert np.sum(spans.highs - spans.lows) == 64 * (30 + 32 * 20)


@pytest.mark.parametrize(
    ("size", "num_pages", "pays"), [(64, 3, False), (2, 8, False), (4, 8, True), (1, 99, False)]
)
def test_only_what_is_worth_it_is_shared(size, num_pages, pays):
    tables = [[*range(num_pages), -1 - row] for row in range(size)]
    assert cascade_for(tables).ends.any() == pays
    request = types.SimpleNamespace(prompt=np.zeros(64 * num_pages + 9, np.int32))
    assert cascades.could_share([request] * size) == pays


@pytest.mark.parametrize("kind", ["chain", slow("tree"), slow("window"), slow("preempted")])
def test_log_probabilities_equal_teacher_forcings(kind, monkeypatch):
    config, rngs = models.LlamaConfig(6, 8, 8, 1, 2, 1, 8), nnx.Rngs(0)
    small, options = models.Llama(config, rngs=rngs), {}
    if kind == "window":
        config = models.LlamaConfig(6, 8, 8, 2, 2, 1, 8, window=100, sliding_layers=(1,))
    if kind == "preempted":
        options["cache_bytes"] = 13 * 2 * 2 * 64 * 8 * 4
    target = models.Llama(config, rngs=rngs)
    drafter = (
        ModelDrafter(small, tree=TopKTree(2, 2, 4)) if kind == "tree" else ModelDrafter(small, 2)
    )
    text, shared = np.random.default_rng(0).integers(6, size=300).tolist(), []

    def spy(tables):
        shared.append((cascade := cascade_for(tables)).ends.max())
        return cascade

    monkeypatch.setattr(cascades, "_FEWEST_PAGES", 2)
    monkeypatch.setattr(cascades, "_FEWEST_SAVED", 2)
    monkeypatch.setattr(batch, "cascade_for", spy)
    prompts, budgets = [text, [*text[:140], 0, 0, 0, 0]], [200 if options else 12, 3]
    options |= {"max_new_tokens": budgets, "n": 2, "logprobs": True, "batch_size": 4}
    results = generate(KEY, target, drafter, prompts, implementation="interpret", **options)
    assert max(shared) == 256
    for prompt, samples in zip(prompts, results, strict=True):
        for sample in samples:
            logits = target(np.array(prompt + sample.tokens))[len(prompt) - 1 : -1]
            wanted = jax.nn.log_softmax(logits)[np.arange(len(logits)), np.array(sample.tokens)]
            np.testing.assert_allclose(sample.logprobs, wanted, atol=1e-4)


@pytest.mark.slow
def test_a_member_that_turns_nan_leaves_its_group_alone(monkeypatch):
    monkeypatch.setattr(cascades, "_FEWEST_SAVED", 4)
    target = models.Llama(models.LlamaConfig(6, 8, 8, 1, 2, 1, 8), rngs=nnx.Rngs(0))
    table = target.embed_tokens.embedding
    table[...] = table[...].at[5].set(np.nan)
    prompts = [[1, 2, 3] * 90 + [last] for last in (5, 0, 1)]
    options = {"max_new_tokens": 4, "stop_tokens": [5], "logprobs": True}
    with pytest.warns(RuntimeWarning, match=r"sequences \[0\] ended early"):
        shared, apart = (
            generate(KEY, target, None, prompts, implementation=name, **options)
            for name in ("interpret", "xla")
        )
    for found, wanted in zip(shared[1:], apart[1:], strict=True):
        assert found.tokens == wanted.tokens
        np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-5)
