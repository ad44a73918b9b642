"""A module that a user puts in a layer's place, as for LoRA, is what computes that layer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import Sampling, decode_step, init, models, training
from jaxspec.models.layers import Linear
from jaxspec.training.loss import DraftVocab, distillation_loss
from tests.checkpoints import FIXTURES, with_mtp
from tests.support import python

TOKENS = jnp.arange(12) * 5 % 47
KEY, GREEDY = jax.random.key(0), Sampling(0.0)
FAMILIES = ["llama2_linear_biased", "qwen3_5_moe", "deepseek_v32", "deepseek_v4"]
HEADS = ["dspark_rnn", "dspark_gated", "eagle3", "dflash2", "mtp", "deepseek_dspark"]
HEADS += FAMILIES[1:]  # their MTP heads

forward = jax.jit(lambda model: model(TOKENS))


class Changed(nnx.Module):
    """Keeps its layer's weight in view, as PEFT's layers do."""

    def __init__(self, base, function):
        self.weight, self.bias, self.function = base.weight, None, function

    def __call__(self, x):
        return self.function(x @ self.weight[...].T)


def wrapped_and_merged(module):
    """Two copies with the same LoRA on every `Linear`: around it, and added to its weight."""
    wrapped, merged, random = nnx.clone(module), nnx.clone(module), np.random.default_rng(0)
    owners, plain = dict(nnx.iter_graph(wrapped)), dict(nnx.iter_graph(merged))

    def draw(key, shape, dtype):
        return jax.device_put(random.normal(0, 0.2, shape).astype(dtype))

    options = {"a_initializer": draw, "b_initializer": draw, "rngs": nnx.Rngs(0)}
    for path, layer in owners.items():
        if isinstance(layer, Linear):
            weight = np.asarray(layer.weight[...])
            lora = nnx.LoRA(weight.shape[1], 2, len(weight), base_module=layer, **options)
            setattr(owners[path[:-1]], path[-1], lora)
            change = (np.asarray(lora.lora_a[...]) @ np.asarray(lora.lora_b[...])).T
            plain[path].weight.set_value(jax.device_put((weight + change).astype(weight.dtype)))
    return wrapped, merged


def target_and_head(name, folder, dtype="float32"):
    if name in FAMILIES:
        target = models.load(with_mtp(name, folder / name), dtype=dtype, fp8=False)
        return target, models.load_head(folder / name, target)
    family = "deepseek_v4" if "deepseek" in name else "qwen3"
    target = models.load(FIXTURES / family, dtype=dtype, fp8=False)
    return target, models.load_head(FIXTURES / name, target)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow_repeats
def test_lora_on_every_layer_of_a_model_equals_merged_weights(name):
    wrapped, merged = wrapped_and_merged(models.load(FIXTURES / name, fp8=False))
    np.testing.assert_allclose(forward(wrapped), forward(merged), atol=1e-4)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow_repeats
def test_lora_on_every_layer_of_a_head_equals_merged_weights(name, tmp_path):
    target, head = target_and_head(name, tmp_path)
    shapes = jax.eval_shape(
        lambda: target.extend_tapped(target.init_cache(12), TOKENS, 0, taps=head.taps)[1]
    )
    features = [np.random.default_rng(0).normal(size=x.shape).astype("f4") for x in shapes]

    @jax.jit
    def logits(drafter):
        state = drafter.observe(drafter.init_cache(16), features, TOKENS, 0, jnp.int32(11))
        return drafter.propose(KEY, state, TOKENS, jnp.int32(12), GREEDY)[0].logits

    drafters = (each.drafter(target, 2, sampled=True) for each in wrapped_and_merged(head))
    np.testing.assert_allclose(*map(logits, drafters), atol=1e-4)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.slow_repeats
def test_float32_lora_leaves_a_step_in_bfloat16(name, tmp_path):
    def step(target, head):
        drafter = head.drafter(target, 2)
        state = init(KEY, target, drafter, TOKENS, max_new_tokens=4)
        taps = target.extend_tapped(target.init_cache(12), TOKENS, 0, taps=(-1,))[1]
        return taps, decode_step(target, drafter, state)

    plain = target_and_head(name, tmp_path, "bfloat16")
    wrapped = [wrapped_and_merged(each)[0] for each in plain]
    assert jax.eval_shape(step, *wrapped) == jax.eval_shape(step, *plain)


@pytest.mark.slow
def test_a_head_is_trained_for_the_wrapped_output_layer():
    target = models.load(FIXTURES / "llama2")
    random, shape = np.random.default_rng(0), (1, 11, target.config.hidden_size)
    states = {tap: random.normal(size=shape).astype("f4") for tap in (-1, 0, 1, 2)}
    corpus = training.Corpus(np.asarray(TOKENS)[None], states, np.ones((1, 11), bool))

    def loss(target):
        head = training.new_head(KEY, "eagle3", target, corpus)
        vocab = DraftVocab.of(head, target)
        return jax.jit(distillation_loss)(KEY, head, vocab, corpus, np.arange(40))

    np.testing.assert_allclose(*map(loss, wrapped_and_merged(target)), rtol=1e-5)


@pytest.mark.slow
def test_the_absorbed_projection_takes_a_bias():
    model = models.load(FIXTURES / "deepseek_v32", fp8=False)
    expected, attention = nnx.clone(model), model.layers[0].self_attn
    attention.kv_b_proj = Changed(attention.kv_b_proj, lambda y: y + 0.5)
    # It moves every value by as much, and so their weighted mean.
    output = expected.layers[0].self_attn.o_proj
    output.bias = nnx.data(nnx.Param(0.5 * output.weight[...].sum(axis=1)))
    np.testing.assert_allclose(forward(model), forward(expected), atol=1e-4)


def test_another_kind_of_norm_is_called():
    model = models.load(FIXTURES / "llama2")
    expected, layer = nnx.clone(model), model.layers[0]
    layer.input_layernorm = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
    expected.layers[0].input_layernorm = nnx.Sequential(layer.input_layernorm)
    chex.assert_trees_all_close(forward(model), forward(expected))


@pytest.mark.slow
def test_a_lookalike_in_a_split_model_sees_its_whole_weight():
    script = """
import jax, numpy as np
from jaxspec import models
from tests.models.test_replaced_layers import FIXTURES, Changed, forward
whole = models.load(FIXTURES / "qwen2")
split = models.shard(whole, jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,)))
for mlp in whole.layers[0].mlp, split.layers[0].mlp:
    mlp.down_proj = Changed(mlp.down_proj, jax.numpy.tanh)
np.testing.assert_allclose(forward(split), forward(whole), atol=1e-5)
"""
    result = python("-c", script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert result.returncode == 0, result.stderr


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    model = models.load(FIXTURES / "deepseek_v32")
    attention = model.layers[0].self_attn
    attention.kv_b_proj = Changed(attention.kv_b_proj, jnp.tanh)
    with pytest.raises(TypeError, match=r"kv_b_proj is absorbed.* this Changed is not"):
        forward.eval_shape(model)
    model = models.load(FIXTURES / "deepseek_v4")
    model.layers[0].input_layernorm = nnx.LayerNorm(16, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match=r"input_layernorm .* got a LayerNorm"):
        forward.eval_shape(model)
    model, head = target_and_head("mtp", tmp_path)
    model.embed_tokens = nnx.Sequential(model.embed_tokens, jnp.tanh)
    with pytest.raises(TypeError, match=r"embed_tokens must be an nnx\.Embed"):
        forward.eval_shape(model)
    head.eh_proj = Changed(head.eh_proj, jnp.tanh)
    with pytest.raises(TypeError, match="no place for the Changed at eh_proj"):
        models.save_head(head, tmp_path)


@pytest.mark.parametrize("name", ["llama2", "qwen3"], ids=["untied", "tied"])
def test_read_out_is_the_module_in_lm_heads_place(name):
    @jax.jit
    def read(model):
        logits, (hidden,), _ = model.extend_tapped(model.init_cache(12), TOKENS, 0, taps=(-1,))
        return logits, hidden, model.read_out(hidden)

    model, rngs = models.load(FIXTURES / name), nnx.Rngs(0)
    base = Linear(model.config.hidden_size, model.vocab_size, False, "float32", rngs)
    outputs, inputs = base.weight.shape
    model.lm_head = lora = nnx.LoRA(inputs, 2, outputs, base_module=base, rngs=rngs)
    lora.lora_b[...] += 1
    logits, hidden, alone = read(model)
    expected = hidden @ (base.weight[...].T + lora.lora_a[...] @ lora.lora_b[...])
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    np.testing.assert_allclose(alone, expected, atol=1e-5)
