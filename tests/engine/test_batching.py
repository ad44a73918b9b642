"""`generate` with few slots, few pages and shared prefixes, against one sequence at a time."""

import dataclasses
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxspec
from jaxspec import (
    Finish,
    ModelDrafter,
    NGramDrafter,
    PromptCache,
    SampledTree,
    TopKTree,
    adapters,
    generate,
    models,
)
from jaxspec.engine.runner import Runner
from jaxspec.engine.scheduler import Scheduler
from jaxspec.utils.devices import bytes_of
from tests.checkpoints import FIXTURES
from tests.toy import Ragged, Trigram

KEY, CAPACITY, VOCAB = jax.random.key(0), 300, 6
CONFIG = models.LlamaConfig(VOCAB, 8, 8, 1, 2, 1, 8)
SPARSE = {"glm": "glm_moe_dsa", "v4": "deepseek_v4"}
HEADS = "eagle3", "mtp"  # which read a token themselves, for their first draft
PAGE_BYTES = 2 * 64 * 8 * 4
TEXT = np.random.default_rng(0).integers(VOCAB, size=CAPACITY).tolist()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counting:
    """Has a state that no prefill could rebuild."""

    def init(self, prompt, length, capacity):
        return jnp.int32(0)

    def propose(self, key, state, *_):
        return jaxspec.Draft(jnp.stack([state % VOCAB, state % 5])), state + 1


def sparse_pair(kind, rngs):
    """A model with an indexer, and its MTP head. Unquantised, so that chunks change no rounding."""
    config = models.load_config(FIXTURES / SPARSE[kind])
    config = dataclasses.replace(config, vocab_size=VOCAB, stop_tokens=(), fp8=False)
    if kind == "glm":
        config = dataclasses.replace(config, num_layers=2, dense_layers=(0, 1, 2))
        target, head = models.DeepseekV32(config, rngs=rngs), models.LatentMTP(config, rngs=rngs)
        return target, head.drafter(target, 3)
    config = dataclasses.replace(config, ratios=(4, 128), hash_layers=())
    return models.DeepseekV4(config, rngs=rngs), NGramDrafter(3)


@functools.cache
def pair(kind):
    if kind in SPARSE:
        return jax.jit(lambda: sparse_pair(kind, nnx.Rngs(0)))()
    rngs = nnx.Rngs(0)
    target, small = models.Llama(CONFIG, rngs=rngs), models.Llama(CONFIG, rngs=rngs)
    if kind == "adapted":
        return adapt(target), ModelDrafter(small, 2)
    eagle = models.Eagle3(models.Eagle3Config(CONFIG, (0, 1), 8), rngs=rngs)
    dflash = models.DFlash(models.DFlashConfig(CONFIG, (1,), 1, 4, 0), rngs=rngs)
    return target, {
        "none": None,
        "ngram": NGramDrafter(),
        "model": ModelDrafter(small, 3),
        "top-k tree": ModelDrafter(small, tree=TopKTree(3, 3, 5)),
        "sampled tree": ModelDrafter(small, tree=SampledTree((2, 2))),
        "eagle3": eagle.drafter(target, 3),
        "dflash": dflash.drafter(target, 2),
        "mtp": models.MTP(CONFIG, rngs=rngs).drafter(target, 2),
        "wrapped": Ragged(ModelDrafter(small, 2)),
        "stateful": Counting(),
    }[kind]


def adapt(llama):
    def init_cache(llama, size):  # plain arrays, as someone else's model would have
        return jax.tree.leaves(llama.init_cache(size))

    def forward(llama, arrays, tokens, start):
        structure = jax.tree.structure(
            jax.eval_shape(lambda: llama.init_cache(64 * len(arrays[0])))
        )
        logits, cache = llama.extend(structure.unflatten(arrays), tokens, start)
        return logits, jax.tree.leaves(cache)

    return adapters.cached(forward, init_cache, llama)


@jax.jit
def _alone(key, target, drafter, prompt, length, budget):
    sizes = {"prompt_length": length, "max_new_tokens": budget, "capacity": CAPACITY}

    def step(carry):
        state, info = jaxspec.decode_step(target, drafter, carry[0])
        return state, carry[1] + 1, carry[2] + info.num_accepted

    start = jaxspec.init(key, target, drafter, prompt, **sizes), 0, 0
    state, *counts = jax.lax.while_loop(lambda carry: carry[0].finish == 0, step, start)
    return state.tokens, counts


def assert_as_alone(key, target, drafter, prompt, result):
    """The pure step, with a cache of its own. Equal counts show that the drafts were equal too."""
    padded = np.pad(prompt, (0, CAPACITY - len(prompt)))
    tokens, counts = _alone(key, target, drafter, padded, len(prompt), len(result.tokens))
    assert result.tokens == tokens[len(prompt) :][: len(result.tokens)].tolist()
    assert [result.num_steps, result.num_accepted] == counts


def kinds(*quick, more=()):
    every = ["none", "ngram", "model", "top-k tree", "sampled tree", "eagle3", "dflash", "mtp"]
    every += ["wrapped", "stateful", "adapted", *more]
    slow = [pytest.param(kind, marks=pytest.mark.slow) for kind in every if kind not in quick]
    return pytest.mark.parametrize("kind", [*quick, *slow])


@kinds("model", "stateful", more=SPARSE)
@settings(max_examples=5)
@example(sizes=[(9, 1, 200)] * 3, batch_size=3, keeps_texts=False)
@example(
    sizes=[(150, 3, 9), (128, 0, 70), (129, 9, 1), (150, 3, 30)], batch_size=1, keeps_texts=True
)
@given(
    sizes=st.lists(
        st.tuples(st.integers(1, 150), st.integers(0, 9), st.integers(0, 140)),
        min_size=1,
        max_size=6,
    ),
    batch_size=st.sampled_from([1, 3]),
    keeps_texts=st.booleans(),
)
@pytest.mark.slow_repeats
def test_texts_equal_those_of_one_sequence_at_a_time(kind, sizes, batch_size, keeps_texts):
    target, drafter = pair(kind)
    prompts = [TEXT[:shared] + [i % VOCAB] * own for i, (shared, own, _) in enumerate(sizes)]
    keys, budgets = jax.random.split(KEY, len(sizes)), [budget for *_, budget in sizes]
    results = generate(
        keys,
        target,
        drafter,
        prompts,
        max_new_tokens=budgets,
        capacity=CAPACITY,
        batch_size=batch_size,
        cache_bytes=tight_memory(kind, batch_size),
        prompt_cache=PromptCache() if keeps_texts else None,
    )
    assert [len(result.tokens) for result in results] == budgets
    for key, prompt, result in zip(keys, prompts, results, strict=True):
        assert_as_alone(key, target, drafter, prompt, result)


def tight_memory(kind, batch_size):
    """Seven pages, where one sequence may need five."""
    if kind in SPARSE:
        runner = Runner(*pair(kind), {"method": "auto"}, None)
        runner.use_keys(jax.random.key_impl(KEY))
        shapes = runner.footprint(CAPACITY)
        assert shapes.is_target_paged
        # A quarter goes to snapshots, if there are any.
        return (7 if shapes.is_paged else 9) * bytes_of(
            shapes.pages
        ) + batch_size * shapes.slot_bytes
    paged = 1 if kind in ("none", "ngram", "wrapped", "stateful", "adapted") else 2
    own = 5 * PAGE_BYTES + 4 * CAPACITY if kind in ("wrapped", "adapted") else 32
    return (9 if kind == "wrapped" else 7) * paged * PAGE_BYTES + batch_size * own


def test_that_memory_is_tight_enough_to_set_sequences_aside(monkeypatch):
    counts, reserve = [], Scheduler.reserve
    monkeypatch.setattr(Scheduler, "reserve", lambda s: counts.append(reserve(s)) or counts[-1])
    options = {"capacity": CAPACITY, "batch_size": 3, "cache_bytes": tight_memory("model", 3)}
    generate(KEY, *pair("model"), [TEXT[:10]] * 3, max_new_tokens=200, **options)
    assert any(counts)


@kinds("eagle3", "adapted")
@pytest.mark.slow_repeats
def test_samples_and_conversations_reuse_what_was_read(kind):
    (target, drafter), cache = pair(kind), PromptCache()
    options = {"max_new_tokens": 20, "capacity": CAPACITY, "batch_size": 3, "prompt_cache": cache}
    samples = generate(KEY, target, drafter, TEXT[:100], n=3, **options)
    assert [sample.num_cached for sample in samples] == [0, *[99 - (kind in HEADS)] * 2]
    for key, sample in zip(jax.random.split(KEY, 3), samples, strict=True):
        assert_as_alone(key, target, drafter, TEXT[:100], sample)

    for prompt, fewest in (TEXT[:100] + samples[1].tokens + [1, 2], 114), (TEXT[:70], 68):
        reply = generate(KEY, target, drafter, prompt, **options)
        assert fewest <= reply.num_cached < len(prompt)
        assert_as_alone(KEY, target, drafter, prompt, reply)


@pytest.mark.slow
def test_rings_are_reused_only_as_far_as_they_roll_back():
    target, cache = models.load(FIXTURES / "deepseek_v4", fp8=False), PromptCache()
    options = {"max_new_tokens": 9, "capacity": CAPACITY, "stop_tokens": []}
    first = generate(KEY, target, NGramDrafter(), TEXT[:150], prompt_cache=cache, **options)
    turns = TEXT[:150] + first.tokens + [1], [*TEXT[:120], 7], [*TEXT[:20], 7]
    for prompt, is_reused in zip(turns, (True, True, False), strict=True):
        reply = generate(KEY, target, NGramDrafter(), prompt, prompt_cache=cache, **options)
        assert (reply.num_cached > 0) == is_reused
        assert reply == generate(KEY, target, NGramDrafter(), prompt, **options)


class TestPromptCache:
    def ask(self, cache, target, prompt=TEXT[:30], **options):
        options = {"max_new_tokens": 4, "prompt_cache": cache} | options
        return generate(KEY, target, None, prompt, **options)

    @pytest.mark.slow
    def test_a_growing_conversation_grows_the_pools_and_keeps_its_text(self):
        (target, _), cache = pair("none"), PromptCache()
        self.ask(cache, target)
        size, longer = bytes_of(cache.pools), self.ask(cache, target, TEXT[:280])
        assert (longer.num_cached >= 29, bytes_of(cache.pools) > size) == (True, True)
        assert longer == self.ask(None, target, TEXT[:280])

    def test_other_weights_reuse_nothing_and_old_ones_are_not_kept_alive(self):
        cache, target = PromptCache(), jax.device_put(Trigram.random(0, VOCAB))
        assert [self.ask(cache, target).num_cached for _ in range(2)] == [0, 28]
        table, target = weakref.ref(target.table), Trigram.random(1, VOCAB)
        gc.collect()
        assert (table(), self.ask(cache, target).num_cached) == (None, 0)
        target.table[0] += 1
        assert [self.ask(cache, target).num_cached for _ in range(2)] == [0, 28]

    def test_it_outlives_bad_input_and_an_interruption(self):
        def interrupt(*_):
            raise KeyboardInterrupt

        (target, _), cache = pair("none"), PromptCache()
        expected = self.ask(cache, target)
        for options in {"method": "best"}, {"cache_bytes": 9}, {"stream": interrupt}:
            with pytest.raises((ValueError, KeyboardInterrupt)):
                self.ask(cache, target, TEXT[5:40], **options)
        again = self.ask(cache, target)
        assert (again, again.num_cached) == (expected, 28)

    def test_the_least_recently_used_text_goes(self):
        cache, target = PromptCache(max_texts=2), Trigram.random(0, VOCAB)
        reused = [self.ask(cache, target, [first] * 9).num_cached for first in (0, 1, 0, 2, 0, 1)]
        assert (reused, len(cache)) == ([0, 0, 7, 0, 7, 0], 2)


def test_a_request_that_can_never_fit_is_refused_with_the_sizes():
    message = "sequence 1 can never fit: its 200 tokens .* 99 of output need 20,480 bytes .* 9,000"
    with pytest.raises(ValueError, match=message):
        generate(KEY, *pair("none"), [[1], TEXT[:200]], max_new_tokens=99, cache_bytes=9000)


def test_memory_follows_the_tokens_and_not_the_capacity_or_budget():
    cache = PromptCache()
    options = {"max_new_tokens": 2000, "capacity": 2048, "stream": lambda *_: Finish.CANCELLED}
    generate(KEY, *pair("none"), [1], prompt_cache=cache, **options)
    assert bytes_of(cache.pools) == (1 + 16) * PAGE_BYTES


def test_the_number_of_prompts_and_new_weights_compile_nothing(caplog):
    def run(seed, count):
        keys, target = keys_for[count], models_for[seed]
        return generate(keys, target, None, [[1, 2]] * count, max_new_tokens=3, batch_size=4)

    keys_for = {count: jax.random.split(KEY, count) for count in (2, 11)}
    models_for = [models.Llama(CONFIG, rngs=nnx.Rngs(seed)) for seed in range(2)]
    run(0, 2)
    with jax.log_compiles():
        assert len(run(1, 11)) == 11
    assert "Compiling" not in caplog.text


def test_a_long_straggler_moves_to_a_narrower_batch(monkeypatch):
    widths, advance, target = [], Runner.advance, Trigram.random(0)
    monkeypatch.setattr(
        Runner, "advance", lambda *a: widths.append(len(a[1].tables)) or advance(*a)
    )
    keys, budgets = jax.random.split(KEY, 8), [3, 3, 200, 3, 3, 3, 3, 3]
    results = generate(keys, target, None, [[1]] * 8, max_new_tokens=budgets)
    assert (widths[0], widths[-1]) == (8, 1)
    assert results[2] == generate(keys[2], target, None, [1], max_new_tokens=200)
