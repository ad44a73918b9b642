import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import (
    ModelDrafter,
    SampledTree,
    Sampling,
    TopKTree,
    Tree,
    adapters,
    generate,
    models,
    testing,
    training,
)
from jaxspec.protocols import Branches
from jaxspec.training.loss import DraftVocab
from tests.adapters.test_chains import with_a_gru
from tests.checkpoints import FIXTURES
from tests.support import slow

KEY, GREEDY = jax.random.key(0), Sampling(0.0)
VOCAB, WIDTH, OVERFLOWS = 12, 16, 11


def random_weights(seed=0, depth=2):
    random = np.random.default_rng(seed)
    shapes = {"tokens": (VOCAB, WIDTH), "positions": (40, WIDTH), "output": (VOCAB, WIDTH)}
    weights = {name: random.normal(size=shape) for name, shape in shapes.items()}
    weights["tokens"] *= 3
    weights["bias"] = np.where(np.arange(VOCAB) == OVERFLOWS, -99.0, 0)
    weights["layers"] = list(random.normal(0, 0.2, (depth, WIDTH, WIDTH)))
    return jax.tree.map(jnp.float32, weights)


def empty(weights, size):
    """The positions are not the first axis, and one array has none."""
    return [jnp.zeros((WIDTH, size)) for _ in weights["layers"]], jnp.ones(3)


def norm(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def read_out(weights, x):
    return norm(x) @ weights["output"].T + weights["bias"]


def forward(weights, cache, tokens, start, positions, mask):
    x, hidden, written = weights["tokens"][tokens] + weights["positions"][positions], [], []
    for layer, keys in zip(weights["layers"], cache[0], strict=True):
        hidden.append(x)
        written.append(keys := jax.lax.dynamic_update_slice(keys, x.T, (0, start)))
        x += jax.nn.softmax(x @ keys / 99, where=mask) @ keys.T @ layer
    return read_out(weights, x), (written, cache[1]), [*hidden, norm(x)]


def whole(weights, tokens, positions=None, mask=None):
    if positions is None:
        positions, mask = jnp.arange(len(tokens)), jnp.tri(len(tokens), dtype=bool)
    return forward(weights, empty(weights, len(tokens)), tokens, 0, positions, mask)[::2]


def adapt(kind, weights, max_length=40):
    options = {"trees": True, "max_length": max_length}
    if kind == "cached":
        return adapters.cached(forward, empty, weights, **options)
    return adapters.recomputing(whole, weights, **options)


def for_heads(weights):
    ends = (weights[name] for name in ("tokens", "output", "bias"))
    return adapters.with_embeddings(adapt("cached", weights), *ends)


each_adapter = pytest.mark.parametrize("kind", ["cached", "recomputing"])


@each_adapter
@pytest.mark.slow_repeats
def test_a_node_sees_its_own_path_even_beside_a_branch_that_overflows(kind):
    weights = random_weights()
    weights["tokens"] = weights["tokens"].at[OVERFLOWS].set(jnp.nan)
    model, tree = adapt(kind, weights), Tree.from_parents([-1, 0, 0, 1, 2])

    @jax.jit
    def read(model):
        _, cache = model.extend(model.init_cache(9), jnp.array([1, 2]), 0)
        nodes, options = jnp.array([3, OVERFLOWS, 4, 5, 6]), {"branches": Branches.of(tree)}
        logits, (hidden,), cache = model.extend_tapped(cache, nodes, 2, taps=(1,), **options)
        cache = model.compact(cache, 2, jnp.array([0, 2, 4, -1, -1]))
        return logits, hidden, model.extend(cache, jnp.array([7]), 5)[0]

    logits, hidden, after = read(model)
    expected, states = jax.jit(whole)(weights, jnp.array([1, 2, 3, 4, 6, 7]))
    assert np.isnan(logits[1::2]).all()
    np.testing.assert_allclose(jnp.vstack([logits[::2], after]), expected[2:], atol=1e-4)
    np.testing.assert_allclose(hidden[::2], states[1][2:5], atol=1e-4)


@each_adapter
@pytest.mark.parametrize("max_length", [None, 40])
@pytest.mark.slow_repeats
def test_trees_give_the_plain_text_up_to_the_last_position(kind, max_length):
    target, prompt = adapt(kind, weights := random_weights(), max_length), [1, 2, 3] * 7
    drafter = ModelDrafter(target.first_layers(1, read_out, weights), tree=TopKTree(2, 3, 6))
    result = generate(KEY, target, drafter, prompt, max_new_tokens=19, sampling=GREEDY)
    best = jax.jit(whole)(weights, jnp.array(prompt + result.tokens))[0].argmax(axis=1)
    assert (result.tokens, result.num_steps < 13) == (best[20:-1].tolist(), True)


@pytest.mark.slow
def test_a_sampled_tree_is_exact():
    target, other = (adapt("cached", random_weights(seed), None) for seed in (0, 1))
    drafter = ModelDrafter(other, tree=SampledTree((2, 2)))
    testing.assert_matches_distribution(target, drafter, [1, 2], num_tokens=8)


def test_the_first_layers_are_a_shallower_model_and_cost_as_little():
    weights, tokens = random_weights(depth=4), jnp.arange(8)
    shallow = adapt("cached", weights | {"layers": weights["layers"][:1]})
    results = []
    for model in adapt("cached", weights).first_layers(1, read_out, weights), shallow:
        arguments = model, model.init_cache(8)
        read = jax.jit(lambda model, cache: model.extend(cache, tokens, 0)).lower(*arguments)
        read = read.compile()
        results.append((read(*arguments)[0], read.cost_analysis()["flops"]))
    np.testing.assert_allclose(results[0][0], results[1][0], atol=1e-5)
    assert results[0][1] < 1.2 * results[1][1]


@pytest.mark.parametrize("name", ["qwen3", *map(slow, ("qwen3_5", "glm_moe_dsa", "deepseek_v4"))])
def test_a_built_in_model_drafts_with_its_first_layers(name):
    target = models.load(FIXTURES / name)
    early, tokens = target.first_layers(1), jnp.arange(6)
    assert set(map(id, jax.tree.leaves(early))) < set(map(id, jax.tree.leaves(target)))

    @jax.jit
    def both(target, early):
        (x,) = target.extend_tapped(target.init_cache(6), tokens, 0, taps=(1,))[1]
        x = target.hc_head(x) if name == "deepseek_v4" else x
        return early(tokens), target.embeddings.logits(target.norm(x))

    np.testing.assert_allclose(*both(target, early), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", training.KINDS)
def test_a_head_trains_saves_and_drafts(kind, tmp_path):
    target, prompts = for_heads(random_weights()), [[i % 11, i // 11] for i in range(64)]
    corpus = training.record(KEY, target, prompts, training.taps_for(kind, target), length=16)
    untrained = training.new_head(KEY, kind, target, corpus)
    models.save_head(
        training.train_head(KEY, kind, target, prompts, length=16, steps=120), tmp_path
    )
    shape = {"num_drafts": 2, "tree": TopKTree(2, 2, 4) if kind == "eagle3" else None}
    drafters = untrained.drafter(target, **shape), models.load_drafter(tmp_path, target, **shape)
    options = {"max_new_tokens": 14, "sampling": GREEDY, "capacity": 16}
    plain, before, after = (generate(KEY, target, x, prompts, **options) for x in (None, *drafters))
    assert [each.tokens for each in after] == [each.tokens for each in plain]
    assert sum(each.num_steps for each in after) < 0.8 * sum(each.num_steps for each in before)


def test_a_head_learns_from_the_targets_own_logits():
    target = for_heads(weights := random_weights())
    corpus = training.record(KEY, target, [[1, 2]], [], length=6)
    vocab = DraftVocab.of(training.new_head(KEY, "mtp", target, corpus), target)
    logits = np.float32(corpus.states[-1][0]) @ vocab.target_output.T + vocab.target_bias
    np.testing.assert_allclose(logits, jax.jit(whole)(weights, corpus.tokens[0])[0][:-1], atol=0.03)


def test_a_recurrent_model_shows_its_states():
    def step(total, token):
        return jnp.zeros(9), total + token, [jnp.float32([token]), jnp.float32([total + token])]

    model = adapters.recurrent(step, lambda: 0)
    hidden = model.extend_tapped(model.init_cache(4), jnp.array([2, 3]), 0, taps=(-1, 0))[1]
    assert np.ravel(hidden).tolist() == [2, 5, 2, 3]


def test_what_a_head_lacks_is_named():
    weights = random_weights()
    with pytest.raises(TypeError, match=r"adapters\.with_embeddings"):
        training.train_head(KEY, "eagle3", adapt("cached", weights), [[1]])
    with pytest.raises(ValueError, match="gives no hidden states"):
        adapters.with_embeddings(with_a_gru(), weights["tokens"])
    with pytest.raises(
        ValueError, match=r"output_weight must have shape \[12, 16\]; got \[16, 12\]"
    ):
        adapters.with_embeddings(adapt("cached", weights), weights["tokens"], weights["output"].T)
    with pytest.raises(ValueError, match="taps must be from -1 to 2; got 3"):
        adapt("cached", weights).first_layers(3, read_out, weights)
