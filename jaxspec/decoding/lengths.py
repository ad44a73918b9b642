"""Drafters of any length: none, and the fixed ones that `num_drafts="auto"` stands for."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PRNGKeyArray

from jaxspec.core.sampling_params import Sampling
from jaxspec.dispatch import Implementation
from jaxspec.protocols import Draft, Drafter, traits
from jaxspec.utils import checks

NumDrafts = int | Literal["auto"]

# Each is a program to compile. Speed changes little within a factor of two of the best length.
_LENGTHS = 0, 1, 2, 4, 8
_OUTSIDE_GENERATE = 4


def check_num_drafts(value: Any, name: str = "num_drafts") -> NumDrafts:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be an integer or "auto"; got {value!r}')
    return value if isinstance(value, str) else checks.count(name, value, 1)  # type: ignore[return-value]


def lengths_for(target: Any, drafter: Any) -> tuple[int, ...]:
    """The lengths to choose among, from 0 to the most that both can take."""
    has = traits(target, drafter)
    most = has.max_drafts or _LENGTHS[-1]
    most = max(most if has.max_rollback is None else min(most, has.max_rollback), 1)
    return tuple(sorted({min(length, most) for length in _LENGTHS} | {most}))


def with_length(drafter: Any, length: int) -> Any:
    """The state must have the same shapes at every length."""
    return dataclasses.replace(drafter, num_drafts=length)


def fixed(target: Any, drafter: Any) -> Any:
    """For a pure step, which has no clock."""
    if not traits(target, drafter).is_auto:
        return drafter
    return with_length(drafter, min(_OUTSIDE_GENERATE, lengths_for(target, drafter)[-1]))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NoDrafter:
    """Plain decoding, one token a step: what `drafter=None` means."""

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
        return Draft(jnp.zeros(0, jnp.int32)), state


class Resting:
    """Drafts nothing, and keeps another drafter's state. One that observes goes on doing so."""

    propose = NoDrafter.propose

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._drafter, name)


def or_no_drafter(drafter: Drafter | None) -> Drafter:
    if drafter is not None and not traits(None, drafter).proposes:
        raise TypeError(
            f"drafter must have `init` and `propose`; got {type(drafter).__name__}. "
            "Wrap a model in jaxspec.ModelDrafter."
        )
    return NoDrafter() if drafter is None else drafter
