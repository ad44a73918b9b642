"""A module that a user puts in a layer's place, as for LoRA, is what computes that layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxspec import models
from jaxspec.models.layers import Linear
from tests.checkpoints import FIXTURES

TOKENS = jnp.arange(12) * 5 % 47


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
