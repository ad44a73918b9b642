"""Models that keep their keys and values in FP8."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxspec import ModelDrafter, TopKTree, generate, models
from jaxspec.utils.devices import bytes_of
from tests.checkpoints import FIXTURES


def llama(kv_dtype):
    config = models.LlamaConfig(6, 16, 8, 1, 2, 1, 32, kv_dtype=kv_dtype)
    return models.Llama(config, rngs=nnx.Rngs(0))


@pytest.mark.slow
def test_the_engine_samples_the_model_with_that_cache():
    target, plain = llama("fp8"), llama(None)
    assert bytes_of(target.init_cache(64)) == bytes_of(plain.init_cache(64)) * 36 // 128
    prompt, drafter = [1, 2, 3] * 30, ModelDrafter(plain, tree=TopKTree(2, 2, 4))
    for sample in generate(jax.random.key(0), target, drafter, prompt, n=2, logprobs=True):
        text, tokens = np.array(prompt + sample.tokens), np.array(sample.tokens)
        wanted, other = (
            jax.nn.log_softmax(model(text)[len(prompt) - 1 : -1])[np.arange(len(tokens)), tokens]
            for model in (target, plain)
        )
        np.testing.assert_allclose(sample.logprobs, wanted, atol=1e-4)
        assert 1e-4 < np.abs(wanted - other).max() < 0.2


def test_it_has_no_gradient_and_no_other_formats():
    with pytest.raises((TypeError, NotImplementedError), match="gradient"):
        jax.eval_shape(jax.grad(lambda model: model(np.arange(3)).sum()), llama("fp8"))
    with pytest.raises(ValueError, match="kv_dtype"):
        llama("int8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5"])
def test_a_checkpoint_loads_with_that_cache(name):
    narrow, plain = (models.load(FIXTURES / name, kv_dtype=each) for each in ("fp8", None))
    assert bytes_of(narrow.init_cache(128)) < bytes_of(plain.init_cache(128))
    found, wanted = (model(np.arange(9)) for model in (narrow, plain))
    assert 0 < np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)
    with pytest.raises(ValueError, match="kv_dtype is for dense attention"):
        models.load(FIXTURES / "glm_moe_dsa", kv_dtype="fp8")
