"""An `Engine` that lasts: requests that come and go, new weights, and interruptions."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec import (
    Engine,
    Finish,
    ModelDrafter,
    PromptCache,
    adapters,
    generate,
    models,
    processors,
)
from jaxspec.engine import programs, sizing
from jaxspec.engine.runner import Runner
from jaxspec.utils.devices import bytes_of
from tests.checkpoints import FIXTURES
from tests.engine.test_batching import CAPACITY, CONFIG, TEXT, assert_as_alone, pair, tight_memory
from tests.support import slow
from tests.toy import Trigram

KEY, COUNTER = jax.random.key(0), Trigram.counting()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The next visit runs on another thread while the caller has control."""
    start = Runner.__init__

    def init(runner, *arguments):
        start(runner, *arguments)
        runner.overlaps = True

    monkeypatch.setattr(Runner, "__init__", init)


def finish(engine):
    while engine.busy:
        engine.step()


EVENTS = st.one_of(
    st.tuples(
        st.just("add"), st.tuples(st.integers(1, 150), st.integers(0, 9), st.integers(0, 99))
    ),
    st.tuples(st.sampled_from(["steps", "abort", "follow up"]), st.integers(0, 5)),
    st.tuples(st.just("new weights"), st.none()),
)


@pytest.mark.parametrize("kind", ["model", slow("eagle3"), slow("adapted"), slow("glm")])
@settings(max_examples=8)
@given(events=st.lists(EVENTS, min_size=4, max_size=12))
def test_texts_equal_those_of_one_sequence_at_a_time(as_on_a_gpu, kind, events):
    target, drafter = pair(kind)
    sizes = {"capacity": CAPACITY, "batch_size": 3, "cache_bytes": tight_memory(kind, 3)}
    engine, keys, seen = Engine(target, drafter, method="target_only", **sizes), {}, {}
    changes = [(target, {})]  # each set of weights, with the outputs' lengths when it came

    def add(prompt, budget):
        key = jax.random.key(len(keys))
        keys[engine.add(key, prompt, max_new_tokens=budget)] = key

    def step(*seconds):
        for request in engine.step(*seconds):
            seen[request] = seen.get(request, []) + request.new_tokens

    add(TEXT[:99], 70)
    for event, value in events:
        some = list(keys)[(value if isinstance(value, int) else 0) % len(keys)]
        if event == "add":
            add(TEXT[: value[0]] + [len(keys) % 6] * value[1], value[2])
        elif event == "steps":
            for _ in range(value):
                step(0)
        elif event == "abort":
            engine.abort(some)
        elif event == "follow up":
            add(some.text[:280], 9)
        else:
            engine.set_weights(target := jax.tree.map(lambda x: 1.2 * x, target))
            changes.append((target, {request: len(request.output) for request in keys}))
    while engine.busy:
        step()

    for request, key in keys.items():
        assert seen.get(request, []) == request.output
        assert len(request.output) == request.budget or request.finish == Finish.CANCELLED
        starts = [*(lengths.get(request, 0) for _, lengths in changes), len(request.output)]
        for (weights, _), (start, end) in zip(changes, itertools.pairwise(starts), strict=True):
            text = request.text[: len(request.prompt) + start]
            assert request.output[start:end] == plainly(key, weights, text, end - start)


def plainly(key, target, prompt, count):
    options = {"max_new_tokens": count, "capacity": CAPACITY, "method": "target_only"}
    return generate(key, target, None, prompt, **options).tokens


def test_episodes_rejoin_a_busy_batch_and_compile_nothing(as_on_a_gpu, caplog):
    target, random = pair("none")[0], np.random.default_rng(0)
    engine, keys = Engine(target, batch_size=32), iter(list(jax.random.split(KEY, 64 * 20)))
    turns, busy = {}, None

    def take_turn(text, number):
        text = [*text, *random.integers(6, size=random.integers(1, 9))]  # the tool's answer
        budget = int(random.integers(4, 24))
        turns[engine.add(next(keys), text, max_new_tokens=budget)] = number

    def step():
        for request in filter(lambda request: request.done, engine.step()):
            assert turns[request] == 1 or request.num_cached >= len(request.prompt) - 11
            if (number := turns.pop(request)) < 20:
                take_turn(request.text, number + 1)

    for _ in range(64):
        take_turn(TEXT[:40], 1)
    while min(turns.values()) < 3:
        step()
    with jax.log_compiles():
        while engine.busy:
            step()
            busy = engine.mean_batch_size if len(turns) >= 32 else busy
    assert "Compiling" not in caplog.text
    assert busy > 0.9 * 32


def test_new_weights_compile_nothing_and_reach_a_drafter_that_shares_them(caplog):
    old, new = (models.Llama(CONFIG, rngs=nnx.Rngs(seed)) for seed in range(2))
    engine = Engine(old, ModelDrafter(old, 3), capacity=CAPACITY, batch_size=3)
    engine.add(KEY, TEXT[:99])
    finish(engine)
    with jax.log_compiles():
        engine.set_weights(new)
        request = engine.add(KEY, TEXT[:99], max_new_tokens=20)
        finish(engine)
    assert "Compiling" not in caplog.text
    assert (request.num_cached, request.result().num_steps) == (0, 5)
    assert_as_alone(KEY, new, ModelDrafter(new, 3), TEXT[:99], request.result())
    with pytest.raises(ValueError, match=r"like the old ones; got bfloat16\[6,8\] in the place"):
        engine.set_weights(jax.tree.map(lambda x: x.astype(jnp.bfloat16), new))
    with pytest.raises(ValueError, match="the same classes, configs and layers"):
        engine.set_weights(COUNTER)


def test_each_request_has_its_own_stops_and_processor():
    engine = Engine(COUNTER, processor=processors.logit_bias({5: -np.inf}, 10), batch_size=4)
    plain = engine.add(KEY, [5], max_new_tokens=6)
    engine.step(0)
    stopped = engine.add(KEY, [5], stop_sequences=[[7, 8]], stop_tokens=[0, 1, 2, 3, 4] * 2)
    banning = engine.add(KEY, [5], processor=processors.logit_bias({8: -np.inf}, 10))
    with pytest.raises(ValueError, match="may differ only in their values"):
        engine.add(KEY, [5], processor=processors.min_length(3))
    shared = engine.add(KEY, [2])
    finish(engine)
    outputs = [request.output for request in (plain, stopped, banning, shared)]
    assert outputs == [[6, 7, 8, 9, 0, 1], [6, 7, 8], [6, 7], [3, 4]]


def test_a_request_with_no_budget_is_given_by_the_next_step():
    request = (engine := Engine(COUNTER)).add(KEY, [1], max_new_tokens=0)
    assert (request.done, engine.busy, engine.step(), engine.busy) == (True, True, [request], False)
    with pytest.raises(ValueError, match="prompt must have at least one token"):
        engine.add(KEY, [])


@pytest.mark.parametrize("kind", ["in slots", slow("paged")])
def test_the_capacity_grows_with_the_text_and_not_with_the_budget(monkeypatch, kind):
    monkeypatch.setattr(sizing, "_FIRST_CAPACITY", 128)
    monkeypatch.setattr(sizing, "_FIRST_PAGED_CAPACITY", 128)
    target = Trigram.random(0) if kind == "in slots" else pair("none")[0]
    engine = Engine(target, None)
    (request,) = engine.add_batch(KEY, [1], max_new_tokens=10**8, last=True)
    sizes = set()
    while len(request.output) < 250:
        engine.step()
        sizes.add(engine._runner.slots.tokens.shape[1])
    assert (sizes, request.output[:250]) == ({192, 768}, plainly(KEY, target, [1], 250))


@pytest.mark.parametrize("after", [0, 1, 3, 6, 9])
def test_an_engine_goes_on_after_an_interruption_at_any_launch(monkeypatch, after):
    target, drafter = pair("model")
    engine = Engine(target, drafter, capacity=CAPACITY, batch_size=3, method="target_only")
    requests = engine.add_batch([KEY] * 4, [TEXT[:n] for n in (99, 150, 9, 70)], max_new_tokens=9)
    call, counts = Runner.call, itertools.count()

    def interrupted(*arguments):
        result = call(*arguments)  # which has used up what was donated
        if next(counts) == after:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Runner, "call", interrupted)
    with pytest.raises(KeyboardInterrupt):
        finish(engine)
    finish(engine)
    assert [r.output for r in requests] == [plainly(KEY, target, r.prompt, 9) for r in requests]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_exception_that_leaves_generate_has_the_results_so_far(as_on_a_gpu, error):
    def stream(index, tokens):
        if index == 5:
            raise error

    with pytest.raises(error) as caught:
        generate(KEY, COUNTER, None, [[0]] * 4, n=2, max_new_tokens=2, batch_size=2, stream=stream)
    results = caught.value.generations
    assert [[each.tokens for each in samples] for samples in results[:2]] == [[[1, 2]] * 2] * 2
    assert (results[3][1].tokens, results[3][1].finish) == ([], Finish.RUNNING)


def test_stops_and_cancelling_cut_what_an_overlapping_visit_wrote(as_on_a_gpu):
    def stream(index, tokens):
        return Finish.CANCELLED if (index, tokens) == (0, [3]) else None

    options = {"stop_sequences": [[6, 7]], "stream": stream, "prompt_cache": PromptCache()}
    for _ in range(2):
        results = generate(KEY, COUNTER, None, [[0]] * 6, **options)
        assert [len(result.tokens) for result in results] == [3, *[7] * 5]
        assert [result.num_steps for result in results] == [3, *[7] * 5]


def test_the_pools_give_way_to_a_program_that_needs_the_room(monkeypatch):
    start, pools = Runner.open, []

    def free_bytes(device):
        return 2**21 - bytes_of(pools[-1].pools) if pools else None

    def open_as_on_a_gpu(runner, *arguments):
        start(runner, *arguments)
        pools.append(runner)

    monkeypatch.setattr(Runner, "open", open_as_on_a_gpu)
    monkeypatch.setattr(Runner, "checks_room", property(lambda _: True, lambda *_: None), False)
    monkeypatch.setattr(sizing, "free_memory", lambda *_: 2**21)
    monkeypatch.setattr("jaxspec.utils.devices.free_bytes", free_bytes)
    engine = Engine(target := pair("none")[0], capacity=CAPACITY, batch_size=3)
    request = engine.add(KEY, TEXT[:99], max_new_tokens=9)
    finish(engine)
    assert len(pools) > 1
    assert 2**20 < bytes_of(pools[-1].pools) < 2**21
    assert request.output == plainly(KEY, target, TEXT[:99], 9)


def recurrent():
    def step(weights, state, token):
        state = jnp.tanh(0.3 * state @ weights[0] + weights[1][token])
        return state @ weights[2], state

    weights = jax.random.normal(KEY, (3, 12, 12))
    return adapters.recurrent(step, lambda _: jnp.zeros(12), weights)


@functools.cache
def with_a_state(kind):
    if kind == "recurrent":
        return recurrent()
    config = dataclasses.replace(models.load_config(FIXTURES / kind), stop_tokens=())
    if kind == "qwen3_5":
        return models.Qwen35(dataclasses.replace(config, max_length=CAPACITY), rngs=nnx.Rngs(0))
    return pair("v4")[0]


STATES = pytest.mark.parametrize("kind", ["recurrent", slow("qwen3_5"), slow("deepseek_v4")])


@STATES
def test_a_prefix_remembers_how_far_the_one_that_it_came_from_had_read(kind):
    target, cache = with_a_state(kind), PromptCache()
    back = target.max_rollback - 2
    lengths = [200, 200 - back, 200 - 2 * back]
    for length in lengths:
        prompt, options = [*TEXT[:length], (TEXT[length] + 1) % 6], {"capacity": CAPACITY}
        result = generate(
            KEY, target, None, prompt, max_new_tokens=1, prompt_cache=cache, **options
        )
        assert result == generate(KEY, target, None, prompt, max_new_tokens=1, **options)
        assert (len(result.tokens), result.num_cached > 0) == (1, length == lengths[1])


@STATES
def test_a_system_prompt_is_read_once_and_several_prompts_at_a_time(monkeypatch, kind):
    target, call, lanes = with_a_state(kind), Runner.call, []

    def spy(runner, program, *arguments):
        if program is programs.read:
            lanes.append(np.count_nonzero(arguments[-1].counts))
        return call(runner, program, *arguments)

    monkeypatch.setattr(Runner, "call", spy)
    prompts = [TEXT[:100] + [i] * (target.max_rollback + 8) for i in range(6) if i != TEXT[100]]
    results = generate([KEY] * 5, target, None, prompts, max_new_tokens=5, capacity=CAPACITY)
    assert ([result.num_cached for result in results], max(lanes)) == ([0, *[99] * 4], 4)
    assert [each.tokens for each in results] == [plainly(KEY, target, x, 5) for x in prompts]


def test_a_prompt_cache_keeps_as_many_conversations_as_fit():
    options = {"prompt_cache": PromptCache(), "max_new_tokens": 4, "batch_size": 32}
    target, texts = pair("none")[0], np.random.default_rng(0).integers(6, size=(80, 130)).tolist()
    replies = generate(KEY, target, None, texts, **options)
    texts = [[*text, *reply.tokens, 5] for text, reply in zip(texts, replies, strict=True)]
    assert min(each.num_cached for each in generate(KEY, target, None, texts, **options)) >= 130
