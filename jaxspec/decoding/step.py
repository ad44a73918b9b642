"""Speculative decoding of one sequence: draft, read, verify, commit."""

from collections.abc import Sequence
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxspec.core.indexing import PADDING, take
from jaxspec.core.sampling_params import Sampling
from jaxspec.core.tree import Tree
from jaxspec.core.verdict import Status, Verdict
from jaxspec.core.verify_methods import VERIFIERS, Method, Thresholds, choose_verifier
from jaxspec.decoding.lengths import fixed, or_no_drafter
from jaxspec.decoding.limits import (
    check_capacity,
    check_model,
    check_prompt,
    check_rollback,
    check_trees,
    fitting_capacity,
)
from jaxspec.decoding.own_rules import checked_verdict
from jaxspec.decoding.prefill import prefill, read
from jaxspec.decoding.processing import Cursor, as_pytree, process_nodes, state_after
from jaxspec.decoding.state import Finish, Info, State
from jaxspec.dispatch import Implementation, prefer
from jaxspec.ops.sampling.api import probabilities, scalar_sampling
from jaxspec.ops.verification.api import check_tree, verify
from jaxspec.protocols import (
    AcceptanceRule,
    Branches,
    Draft,
    Drafter,
    Model,
    ObservingDrafter,
    Processor,
    TreeModel,
    traits,
)
from jaxspec.utils import checks

Logprobs = bool | Literal["sampled"]


def init(
    key: PRNGKeyArray,
    target: Model,
    drafter: Drafter | None,
    prompt: Int[ArrayLike, " P"] | Sequence[int],
    *,
    max_new_tokens: Int[ArrayLike, ""],
    sampling: Sampling = Sampling(),
    processor: Processor | None = None,
    stop_tokens: Int[ArrayLike, " stops"] | Sequence[int] | None = None,
    prompt_length: Int[ArrayLike, ""] | None = None,
    capacity: int | None = None,
    implementation: Implementation | None = None,
) -> State:
    """Reads a prompt and returns the state for `decode_step`.

    Args:
        key: A JAX random key for the whole sequence.
        target: The model whose distribution the output has.
        drafter: Proposes tokens; None is plain decoding.
        prompt: Token ids, at least one.
        max_new_tokens: The length budget.
        sampling: Temperature and filters.
        processor: Changes the target's logits first; see `jaxspec.processors`.
        stop_tokens: Tokens that end the sequence; the target's own by default.
        prompt_length: How many of `prompt` are real, if it is padded. Clamped to its size.
        capacity: Room for prompt and output; by default just enough, or all that the target
            has. Needed if `max_new_tokens` is traced.
        implementation: As in `decode_step`.

    Raises:
        ValueError: If the prompt is empty, too long, or holds an id that the target lacks.
            Where only run time can tell, the sequence finishes with `Finish.BAD_PROMPT`.
    """
    check_model("target", target)
    _check_concrete_prompt(prompt, prompt_length, target)
    prompt = checks.integers("prompt", prompt, ("P",))
    if not checks.is_traced(max_new_tokens):
        max_new_tokens = checks.count("max_new_tokens", np.asarray(max_new_tokens)[()], 0)
        if capacity is None:
            capacity = fitting_capacity(target, len(prompt) + max_new_tokens)
    capacity = check_capacity(target, capacity, len(prompt))

    length = len(prompt) if prompt_length is None else prompt_length
    length = jnp.clip(checks.integers("prompt_length", length, ()), 0, len(prompt))
    real = jnp.arange(len(prompt)) < length
    known = (prompt >= 0) & (prompt < target.vocab_size)
    bad_prompt = (length == 0) | jnp.any(real & ~known)
    budget = checks.integers("max_new_tokens", max_new_tokens, ())
    stop_tokens = target.stop_tokens if stop_tokens is None else stop_tokens
    readable = jnp.where(real & known, prompt, 0), jnp.maximum(length, 1)
    drafter = fixed(target, or_no_drafter(drafter))
    with prefer(implementation):
        observed = drafter.init(*readable, capacity)
        cache, drafter_state = prefill(
            target, target.init_cache(capacity), *readable, drafter, observed
        )
    state = State(
        key=checks.key(key),
        tokens=jnp.pad(
            jnp.where(real, prompt, PADDING), (0, capacity - len(prompt)), constant_values=PADDING
        ),
        length=length,
        prompt_length=jnp.copy(length),  # one buffer cannot be donated twice
        budget=budget,
        stop_tokens=checks.integers("stop_tokens", stop_tokens, ("stops",)),
        sampling=scalar_sampling("sampling", sampling),
        processor=None if processor is None else jax.tree.map(jnp.asarray, as_pytree(processor)),
        finish=_first_reason(
            {
                Finish.BAD_PROMPT: bad_prompt,
                Finish.LENGTH: budget <= 0,
                Finish.CACHE_FULL: length == capacity,
            }
        ),
        cache=cache,
        drafter=drafter_state,
    )
    return state._replace(processor_state=state_after(state.processor, state.context))


def decode_step(
    target: Model,
    drafter: Drafter | None,
    state: State,
    *,
    method: Method | AcceptanceRule = "auto",
    lossy: Thresholds | None = None,
    logprobs: Logprobs = False,
    implementation: Implementation | None = None,
) -> tuple[State, Info]:
    """Drafts, calls the target once, verifies, and commits from one to K + 1 tokens.

    The step is pure, and adds nothing to a finished sequence. For a batch, loop over
    `vmap(decode_step)`: `vmap` of a `while_loop` would copy the caches at every step.

    Args:
        target: The model given to `init`.
        drafter: The drafter given to `init`. Here `num_drafts="auto"` means 4.
        state: From `init` or an earlier step.
        method: As in `verify`; "target_only" gives the text that plain decoding would. Or your own
            `rule(key, draft, target_logits, sampling)`, which returns a `Verdict`.
        lossy: As in `verify`.
        logprobs: True reports the emitted tokens' log-probabilities under the target's own
            logits; "sampled", after the processor, temperature and filters.
        implementation: As in `verify`, for the models' kernels too.
    """
    checks.option("logprobs", logprobs, (False, True, "sampled"))
    check_model("target", target)
    drafter = fixed(target, drafter)
    with prefer(implementation):
        state, draft = propose(target, drafter, state, method, implementation)
        state, raw_logits, features = read_draft(target, drafter, state, draft)
        verdict, logits = judge(target, state, draft, raw_logits, method, lossy)
        state, info = accept(target, drafter, state, draft, verdict, features)
    if logprobs == "sampled":
        probs = jax.vmap(probabilities, (0, None))(logits[verdict.path], state.sampling)
        return state, _with_logprobs(info, jnp.log(probs))
    if logprobs:
        rows = jax.nn.log_softmax(raw_logits[verdict.path].astype(jnp.float32))
        return state, _with_logprobs(info, rows)
    return state, info


def propose(
    target: Model,
    drafter: Drafter | None,
    state: State,
    method: Method | AcceptanceRule,
    implementation: Implementation | None,
) -> tuple[State, Draft]:
    """Asks for a draft, checks it, and drops the nodes that the target must not read."""
    length = _length(state)
    key, drafter, options = _step_keys(state, method)[0], or_no_drafter(drafter), {}
    if state.processor is not None and traits(target, drafter).is_guided:
        options["guide"] = Cursor(state.processor, state.context, target.vocab_size)
    draft, drafter_state = drafter.propose(
        key, state.drafter, state.tokens, length, state.sampling, implementation, **options
    )
    tokens = checks.integers("the drafter's tokens", draft.tokens, ("K",))
    check_rollback("target", target, len(tokens))
    if check_tree(draft.tree, len(tokens) + 1) is not None:
        check_trees("target", target)
        room = len(state.tokens) - length
        if traits(target).has_unknown_limit:
            room = jnp.minimum(room, state.budget - 1)
        tokens = jnp.where(jnp.arange(len(tokens)) < room, tokens, PADDING)
    return state._replace(drafter=drafter_state), draft._replace(tokens=tokens)


def read_draft(
    target: Model, drafter: Drafter | None, state: State, draft: Draft
) -> tuple[State, Float[Array, "K+1 vocab"], list[Array] | None]:
    """The target's one call. Gives its logits, and any hidden states that the drafter wants."""
    nodes = _nodes(target, state, draft)
    count = (
        jnp.minimum(len(nodes), state.budget) if traits(target).has_unknown_limit else len(nodes)
    )
    options: dict[str, Any] = {"num_valid": jnp.where(_is_running(state), count, 0)}
    if draft.tree is not None:
        options["branches"] = Branches.of(draft.tree)
    start = _length(state) - 1
    logits, features, cache = read(target, drafter, state.cache, nodes, start, **options)
    return state._replace(cache=cache), logits, features


def processed(
    target: Model, state: State, draft: Draft, logits: Float[Array, "K+1 vocab"]
) -> Float[Array, "K+1 vocab"]:
    if state.processor is None:
        return logits
    nodes = _nodes(target, state, draft)
    return process_nodes(state.processor, logits, nodes, _tree(draft), state.context)


def judge(
    target: Model,
    state: State,
    draft: Draft,
    logits: Float[Array, "K+1 vocab"],
    method: Method | AcceptanceRule,
    lossy: Thresholds | None,
) -> tuple[Verdict, Float[Array, "K+1 vocab"]]:
    """Applies the processor and verifies. Also gives the processed logits."""
    logits = processed(target, state, draft, logits)
    if callable(method):
        if lossy is not None:
            raise ValueError(f"lossy must be None with your own method; got {lossy}")
        verdict = method(_step_keys(state, method)[1], draft, logits, state.sampling)
        return checked_verdict(verdict, draft.tokens, _tree(draft), logits), logits

    sampled_tree = None if draft.tree is None else draft.tree.sampled
    method, lossy = choose_verifier(
        method, "Draft.sampling", draft.sampling is not None, sampled_tree, lossy
    )
    verdict = verify(
        _step_keys(state, method)[1],
        draft.tokens,
        logits,
        draft.logits,
        sampling=state.sampling,
        draft_sampling=draft.sampling,
        draft_vocab=draft.vocab,
        tree=draft.tree,
        position=_length(state),
        method=method,
        lossy=lossy,
    )
    return verdict, logits


def accept(
    target: Model,
    drafter: Drafter | None,
    state: State,
    draft: Draft,
    verdict: Verdict,
    features: list[Array] | None,
) -> tuple[State, Info]:
    """Commits the verified tokens, and brings the caches in line with them."""
    running, start = _is_running(state), _length(state) - 1
    if draft.tree is not None:
        path = jnp.where(running, verdict.path, PADDING)
        state = state._replace(cache=cast(TreeModel, target).compact(state.cache, start, path))
    state, info = _commit(state, verdict, _count_drafts(draft.tokens, _tree(draft)))
    state = state._replace(processor_state=state_after(state.processor, state.context, start + 1))
    if draft.faulty is not None:
        fault = jnp.where(running & draft.faulty, Status.BAD_DRAFT_PROBABILITY.value, 0)
        info = info._replace(status=info.status | fault)
    if features is not None:
        seen = [each[verdict.path] for each in features], info.tokens, start, info.num_emitted
        observed = cast(ObservingDrafter, drafter).observe(state.drafter, *seen)
        state = state._replace(drafter=observed)
    return state, info


def _is_running(state: State) -> Bool[Array, ""]:
    return state.finish == Finish.RUNNING.value


def _length(state: State) -> Int[Array, ""]:
    return jnp.clip(state.length, 1, len(state.tokens))


def _step_keys(state: State, method: Method | AcceptanceRule) -> list[PRNGKeyArray]:
    """For drafting and for verifying. The length differs in every step, so the noise does too."""
    if isinstance(method, str) and method in VERIFIERS and VERIFIERS[method].samples_target:
        # A drafter that samples with the target's own noise matches it more often.
        return [state.key, state.key]
    return list(jax.random.split(jax.random.fold_in(state.key, _length(state))))


def _nodes(target: Model, state: State, draft: Draft) -> Int[Array, " K+1"]:
    root = state.tokens[_length(state) - 1]
    return jnp.append(root, draft.tokens).clip(0, target.vocab_size - 1)


def _tree(draft: Draft) -> Tree:
    return draft.tree or Tree.chain(len(draft.tokens) + 1)


def _count_drafts(tokens: Int[Array, " K"], tree: Tree) -> Int[Array, ""]:
    cut_off = jnp.any(tree.mask[1:, 1:] & (tokens == PADDING)[None], axis=1)
    return jnp.sum((tree.depths[1:] > 0) & ~cut_off, dtype=jnp.int32)


def _with_logprobs(info: Info, rows: Float[Array, "K+1 vocab"]) -> Info:
    return info._replace(logprobs=take(rows, jnp.arange(len(rows)), info.tokens))


def _check_concrete_prompt(prompt: Any, length: Any, target: Model) -> None:
    if not checks.is_traced((prompt, length)):
        real = prompt if length is None else prompt[: max(int(length), 0)]
        check_prompt("prompt", real, target.vocab_size, target.max_length)


def _commit(state: State, verdict: Verdict, num_drafted: Int[Array, ""]) -> tuple[State, Info]:
    """Appends the verified tokens up to the first stop token, the budget or the capacity."""
    running = _is_running(state)
    capacity = len(state.tokens)
    steps = jnp.arange(len(verdict.tokens), dtype=jnp.int32)
    stops = jnp.any(verdict.tokens[:, None] == state.stop_tokens[None], axis=1)
    emits = (
        running
        & (verdict.tokens != PADDING)
        & (jnp.cumsum(stops) == stops)
        & (steps < state.budget)
        & (state.length + steps < capacity)
    )
    count = jnp.sum(emits, dtype=jnp.int32)
    length, budget = state.length + count, state.budget - count
    finish = _first_reason(
        {
            Finish.STOP_TOKEN: jnp.any(stops & emits),
            Finish.LENGTH: budget <= 0,
            Finish.CACHE_FULL: length >= capacity,
            Finish.BAD_TARGET_ROW: verdict.status & Status.BAD_TARGET_ROW.value != 0,
        }
    )
    # A fault in a row beyond the sequence's end is no fault of the sequence.
    reached = running & ((count > verdict.num_accepted) | (finish == Finish.BAD_TARGET_ROW.value))
    info = Info(
        tokens=jnp.where(emits, verdict.tokens, PADDING),
        num_emitted=count,
        num_drafted=jnp.where(running, num_drafted, 0),
        num_accepted=jnp.minimum(verdict.num_accepted, count),
        status=jnp.where(reached, verdict.status, 0),
    )
    places = jnp.where(emits, state.length + steps, capacity)
    return state._replace(
        tokens=state.tokens.at[places].set(verdict.tokens, mode="drop"),
        length=length,
        budget=budget,
        finish=jnp.where(running, finish, state.finish),
    ), info


def _first_reason(reasons: dict[Finish, Array]) -> Int[Array, ""]:
    finish = jnp.int32(Finish.RUNNING.value)
    for reason, holds in reversed(reasons.items()):
        finish = jnp.where(holds, reason.value, finish)
    return finish
