"""A target's generations, with the hidden states that it passed through."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from tqdm import tqdm

from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.lengths import NoDrafter
from jaxspec.decoding.limits import check_prompt
from jaxspec.decoding.prefill import read
from jaxspec.decoding.state import Finish
from jaxspec.engine.engine import Engine
from jaxspec.engine.inputs import Prompt
from jaxspec.models.language_model import LanguageModel
from jaxspec.utils import checks
from jaxspec.utils.training_defaults import LENGTH


class Corpus(NamedTuple):
    """Texts of one length, in host memory.

    Attributes:
        tokens: Each prompt and its continuation.
        states: For each tap, the target's state at each position but the last, in bfloat16.
        generated: Whether the target chose the token after that position.
    """

    tokens: Int[np.ndarray, "texts T+1"]
    states: dict[int, Float[np.ndarray, "texts T *hidden"]]
    generated: Bool[np.ndarray, "texts T"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorder(NoDrafter):
    taps: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]

    def init(self, prompt: Array, length: Array, capacity: int) -> Any:
        return [jnp.zeros((capacity - 1, *shape), jnp.float32) for shape in self.shapes]

    def observe(
        self, state: list[Array], features: list[Array], _: Array, start: Array, num_valid: Array
    ) -> list[Array]:
        steps = jnp.arange(len(features[0]))
        places = jnp.where(steps < num_valid, start + steps, len(state[0]))
        pairs = zip(state, features, strict=True)
        return [table.at[places].set(new.astype(table.dtype), mode="drop") for table, new in pairs]


def state_shapes(target: LanguageModel, taps: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Of one token's state at each tap."""

    def tapped(model: LanguageModel) -> Any:
        return read(model, _Recorder(taps, ()), model.init_cache(1), jnp.zeros(1, int), 0)[1]

    return tuple(each.shape[1:] for each in jax.eval_shape(tapped, target))


def record(
    key: PRNGKeyArray,
    target: LanguageModel,
    prompts: Sequence[Prompt],
    taps: Iterable[int],
    *,
    length: int = LENGTH,
    sampling: Sampling = Sampling(temperature=0.7),
    batch_size: int = 64,
    progress: bool = False,
) -> Corpus:
    """Continues every prompt to `length` tokens, past any stop token. Tap -1 is always kept."""
    length = checks.count("length", length, 4)
    checks.count("the number of prompts", len(prompts), 1)
    rows = [
        check_prompt(f"prompts[{i}]", p, target.vocab_size, None) for i, p in enumerate(prompts)
    ]
    lengths, taps = np.array([len(row) for row in rows]), tuple(sorted({*taps, -1}))
    if lengths.max() >= length:
        raise ValueError(f"length must exceed the longest prompt's {lengths.max()}; got {length}")
    recorder = _Recorder(taps, state_shapes(target, taps))
    tables = [np.zeros((len(rows), length - 1, *shape), jnp.bfloat16) for shape in recorder.shapes]
    batch_size, budgets = (
        min(checks.count("batch_size", batch_size, 1), len(rows)),
        length - lengths,
    )
    engine = Engine(
        target, recorder, capacity=length, batch_size=batch_size, keep_drafter_states=True
    )
    bar = tqdm(total=int(budgets.sum()), desc="generating", unit="token", disable=not progress)
    with engine, bar:
        requests = engine.add_batch(
            key, rows, max_new_tokens=budgets.tolist(), sampling=sampling, stop_tokens=[], last=True
        )
        while engine.busy:
            for request in engine.step():
                bar.update(len(request.new_tokens))
                if request.finish == Finish.BAD_TARGET_ROW:
                    raise ValueError("the target's logits held NaN, +inf or nothing finite")
                if request.done:
                    for table, states in zip(tables, request.drafter_state, strict=True):
                        table[request.index] = states
                    request.drafter_state = None
    tokens = np.stack([request.text for request in requests])
    generated = np.arange(1, length) >= lengths[:, None]
    return Corpus(tokens, dict(zip(taps, tables, strict=True)), generated)
