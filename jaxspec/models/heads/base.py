"""What every draft head has, and the drafter for heads that predict one token at a time."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, PRNGKeyArray

from jaxspec.core.indexing import PADDING
from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.limits import check_rollback
from jaxspec.dispatch import Implementation
from jaxspec.drafters.growing import Prediction
from jaxspec.drafters.stepwise import StepwiseDrafter
from jaxspec.models.checkpoints.checkpoint import Checkpoint, CheckpointError, Tensors
from jaxspec.models.checkpoints.config_keys import Json
from jaxspec.models.heads.targets import check_embeddings
from jaxspec.models.language_model import LanguageModel
from jaxspec.models.layers import Linear, projection_of, table_of
from jaxspec.models.weights import filled, tensors_of
from jaxspec.ops.embeddings import Embeddings
from jaxspec.protocols import Branches, Draft, Drafter, Guide, HeadState
from jaxspec.utils import meshes


class Head(nnx.Module):
    """A head's own weights. It borrows the target's embedding and output layer unless it has any.

    Attributes:
        kind: Its name in `training` and on the command line.
        taps: The target's states that it reads, as in `TappedModel.extend_tapped`.
    """

    kind: ClassVar[str]
    taps: tuple[int, ...]

    @classmethod
    def fits(cls, target: LanguageModel) -> bool:
        """Whether `for_target` can make a head for this family of model."""
        raise NotImplementedError

    @classmethod
    def taps_for(cls, target: LanguageModel) -> tuple[int, ...]:
        """The taps that `for_target` reads. Its head has them in order and once each."""
        raise NotImplementedError

    @classmethod
    def for_target(
        cls, target: LanguageModel, ids_by_frequency: Int[np.ndarray, " vocab"], *, rngs: nnx.Rngs
    ) -> Self:
        """An untrained head that vLLM and SGLang can run, if they have its kind.

        It is sized for the target and for little data. Common ids come first. A kind with a config
        of its own also takes changes to that.
        """
        raise NotImplementedError

    @classmethod
    def announced_by(cls, saved: dict[str, Any]) -> bool:
        """Whether these contents of a `config.json` describe such a head."""
        raise NotImplementedError

    @classmethod
    def serves_another_model(cls, saved: dict[str, Any], target_config: Any) -> bool:
        """Whether the head comes with a whole model that is not the target."""
        return False

    @classmethod
    def restore(cls, saved: dict[str, Any], tensors: Tensors, target: LanguageModel) -> Self:
        """The inverse of `export`, in the target's dtype."""
        raise NotImplementedError

    @classmethod
    def describe(cls, saved: dict[str, Any], target: LanguageModel) -> Self:
        """For a head in its target's folder: what `restore` fills, with shapes for arrays."""
        raise CheckpointError(f"{cls.__name__} is a draft head; name its target instead")

    @property
    def feature_projection(self) -> Linear | None:
        """The layer that mixes the tapped states, if there is one."""
        return None

    @property
    def max_rollback(self) -> int | None:
        return None

    @property
    def vocab(self) -> Int[Array, " draft_vocab"] | None:
        """The target's id for each row of the head's own output layer, if it has a reduced one."""
        offsets = vars(self).get("d2t")
        return None if offsets is None else jnp.arange(len(offsets), dtype=jnp.int32) + offsets[...]

    def embeddings(self, target: LanguageModel) -> Embeddings:
        own, borrowed = vars(self), target.embeddings
        if "embed_tokens" in own:
            borrowed = Embeddings(table_of(own["embed_tokens"]), borrowed.output_layer)
        return (
            borrowed._replace(head=projection_of(own["lm_head"])) if "lm_head" in own else borrowed
        )

    def join(self, features: list[Array]) -> Float[Array, "T inputs"]:
        """What `feature_projection` takes."""
        return jnp.concatenate([one_stream(x) for x in features], axis=-1)

    def drafter(self, target: LanguageModel, *arguments: Any, **options: Any) -> Drafter:
        raise NotImplementedError

    def check_target(self, target: LanguageModel) -> None:
        """Raises a `CheckpointError` if the head was made for a target of other sizes."""
        raise NotImplementedError

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The contents of `config.json` and of `model.safetensors`."""
        raise NotImplementedError

    def read_other_files(self, checkpoint: Checkpoint) -> None:
        """Takes in whatever a checkpoint has besides those two."""

    def write_other_files(self, folder: Path) -> list[Path]:
        return []

    def filled_for(
        self, target: LanguageModel, saved: Json, tensors: Tensors, rename: Callable[[str], Any]
    ) -> Self:
        """Fills a head of shapes, in the target's FP8 format and on its devices."""
        fp8, mesh = getattr(target.config, "fp8", True), meshes.of_weights(jax.tree.leaves(target))
        return filled(self, tensors, rename, saved=saved, fp8=fp8, mesh=mesh)

    def check_vocab(self, vocab_size: int) -> None:
        if (ids := self.vocab) is not None and len(np.intersect1d(ids, range(vocab_size))) < len(
            ids
        ):
            raise CheckpointError("tensor d2t must map to distinct ids of the vocabulary")

    def tensors_with_t2d(self, vocab_size: int) -> dict[str, np.ndarray]:
        mask = {} if self.vocab is None else {"t2d": np.isin(np.arange(vocab_size), self.vocab)}
        return tensors_of(self) | mask

    def check_made_for(self, target: LanguageModel, **sizes: int | None) -> None:
        check_embeddings(target)
        for name, size in sizes.items():
            if size not in (None, actual := getattr(target.config, name)):
                raise CheckpointError(
                    f"the head was made for another target: its {name} is {size}, and this "
                    f"target's is {actual}"
                )
        if max(self.taps) > target.config.num_layers:
            raise CheckpointError(
                f"the head was made for another target: it reads layer {max(self.taps) - 1}, "
                f"and this target has {target.config.num_layers} layers"
            )


def one_stream(x: Float[Array, "T *streams hidden"]) -> Float[Array, "T hidden"]:
    """DeepSeek-V4 has several residual streams. As in the engines, a head reads their mean."""
    return x.mean(axis=1) if x.ndim == 3 else x


def in_order(taps: tuple[int, ...]) -> tuple[int, ...]:
    """As the engines give a head its taps, whatever the order that its config lists them in."""
    return tuple(sorted(set(taps)))


class StepwiseHead(Head):
    """Entry t pairs a state at t with token t + 1, and predicts token t + 2.

    The state is the target's where it has read the token, and otherwise the head's own.
    """

    reads_trees: ClassVar[bool] = True

    def drafter(self, target: LanguageModel, num_drafts: Any = 4, **options: Any) -> "HeadDrafter":
        """Takes the options of `ModelDrafter`."""
        self.check_target(target)
        return HeadDrafter(self, num_drafts, embeddings=self.embeddings(target), **options)

    def init_cache(self, capacity: int) -> tuple[Any, Float[Array, "*state"]]:
        """An empty cache, and a state of zeros."""
        raise NotImplementedError

    def project(self, features: list[Array]) -> Float[Array, "T *state"]:
        """From the target's tapped states to the head's."""
        return features[0]

    def advance(
        self,
        cache: Any,
        embedded: Float[Array, "T hidden"],
        states: Float[Array, "T *state"],
        start: Int[Array, ""] | int,
        num_valid: Int[Array, ""] | None = None,
        branches: Branches | None = None,
    ) -> tuple[Float[Array, "T *state"], Any]:
        """The next states, under the rules of `TreeModel.extend`."""
        raise NotImplementedError

    def advance_draft(self, *arguments: Any) -> tuple[Float[Array, "T *state"], Any]:
        """`advance`, for tokens that the target has yet to see."""
        return self.advance(*arguments)

    def read_out(self, states: Float[Array, "T *state"]) -> Float[Array, "T hidden"]:
        """What the output layer takes."""
        return states


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadDrafter(StepwiseDrafter):
    """Drafts with an EAGLE-3 or MTP head. `head.drafter(target)` makes one."""

    embeddings: Embeddings = dataclasses.field(kw_only=True)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.model.taps

    def init(self, prompt: Int[Array, " P"], length: Int[Array, ""], capacity: int) -> HeadState:
        return self.init_cache(capacity)

    def prefill(self, state: HeadState, *_: Array) -> HeadState:
        return state  # it learns of the prompt through `observe`

    def init_cache(self, capacity: int) -> HeadState:
        if self.tree is not None and not self.model.reads_trees:
            raise ValueError(f"a {type(self.model).__name__} cannot read trees; draft a chain")
        check_rollback("head", self.model, self.num_drafts)
        return HeadState(*self.model.init_cache(capacity))

    def observe(
        self,
        state: HeadState,
        features: list[Array],
        next_tokens: Int[Array, " T"],
        start: Int[Array, ""],
        num_valid: Int[Array, ""],
    ) -> HeadState:
        embedded, states = self.embeddings.embed(next_tokens), self.model.project(features)
        states, cache = self.model.advance(state.cache, embedded, states, start, num_valid)
        return HeadState(cache, jnp.where(num_valid > 0, states[num_valid - 1], state.latest))

    def propose(
        self,
        key: PRNGKeyArray,
        state: HeadState,
        tokens: Int[Array, " capacity"],
        length: Int[Array, ""],
        sampling: Sampling,
        implementation: Implementation | None = None,
        guide: Guide | None = None,
    ) -> tuple[Draft, HeadState]:
        def predict(states: Array, cache: Any) -> Prediction:
            return Prediction(self.embeddings.logits(self.model.read_out(states)), states, cache)

        def advance(
            drafts: Array, states: Array, cache: Any, num_cached: Array, branches: Branches | None
        ) -> Prediction:
            embedded, start = self.embeddings.embed(drafts), length - 1 + num_cached
            arguments = cache, embedded, states, start, None, branches
            return predict(*self.model.advance_draft(*arguments))

        root = predict(state.latest[None], state.cache)
        draft, cache = self.grow(
            key, root, advance, length, sampling, implementation, guide, self.model.vocab
        )
        # After a prompt of one token, the target has read nothing.
        draft = draft._replace(tokens=jnp.where(length > 1, draft.tokens, PADDING))
        return draft, state._replace(cache=cache)
