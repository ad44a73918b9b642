"""A drafter from a function that guesses."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int, PRNGKeyArray

from jaxspec.adapters.binding import bind, trace
from jaxspec.core.sampling_params import Sampling
from jaxspec.dispatch import Implementation
from jaxspec.protocols import Draft, Drafter

_TRIAL_CAPACITY = 4096


def drafter(propose: Callable[..., ArrayLike], *weights: Any) -> Drafter:
    """`propose` takes the weights, `tokens[capacity]` and `length`, and gives the next few ids.

    They are verified by "target_only", so any guess is safe. -1 ends the draft early.
    """
    guess = bind(propose, weights)
    trace(
        lambda guess: guess(jnp.zeros(_TRIAL_CAPACITY, jnp.int32), jnp.ones((), jnp.int32)), guess
    )
    return _Guesser(guess)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Guesser:
    guess: Callable[[Array, Array], Any]

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> tuple[()]:
        return ()

    def propose(
        self,
        key: PRNGKeyArray,
        state: tuple[()],
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
    ) -> tuple[Draft, tuple[()]]:
        return Draft(self.guess(tokens, length)), state
