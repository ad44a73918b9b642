"""How a checkpoint asks to be decoded: its sampling, and the tokens that end a text."""

import dataclasses
from typing import Any

from jaxspec.core.sampling_params import Sampling
from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import (
    COUNT,
    EPSILON,
    FLAG,
    Json,
    Kind,
    integer_from,
    list_of,
    read,
)

_IDS = Kind("an id or a list of ids", lambda x: COUNT.accepts(x) or list_of(COUNT).accepts(x))
# vLLM writes -1 for no top-k.
_SAMPLING = {"temperature": EPSILON, "top_k": integer_from(-1), "top_p": EPSILON, "min_p": EPSILON}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ModelConfig:
    """What every family's config has. A subclass adds `stop_tokens`, and passes `repr=False`.

    Attributes:
        sampling: What `generation_config.json` asks for; None if it does not say.
        tokenizer_stops: Those of the `stop_tokens` that only the tokenizer's files name.
    """

    sampling: Sampling | None = dataclasses.field(default=None, repr=False)
    tokenizer_stops: tuple[int, ...] = dataclasses.field(default=(), repr=False, compare=False)

    def stopping_at(self: Any, token: int | None) -> Any:
        """The config with the tokenizer's end token among its `stop_tokens`."""
        if token is None or token in self.stop_tokens or token >= self.vocab_size:
            return self
        stop_tokens = (*self.stop_tokens, token)
        return dataclasses.replace(self, stop_tokens=stop_tokens, tokenizer_stops=(token,))

    def __repr__(self) -> str:
        # A training checkpoint resumes only if a digest of this text is unchanged. So it leaves
        # out the two fields above, which training does not use.
        shown = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.repr}
        stops = shown["stop_tokens"]
        shown["stop_tokens"] = type(stops)(x for x in stops if x not in self.tokenizer_stops)
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in shown.items())})"


def read_generation(config: Json, generation: Json) -> Json:
    """A config's `stop_tokens` and `sampling`, from `config.json` and `generation_config.json`."""
    tokens = read(config | generation, "eos_token_id", _IDS, None)
    try:
        sampling = _read_sampling(generation)
    except ValueError as error:
        raise CheckpointError(f"in generation_config.json, {error}") from None
    stop_tokens = (tokens,) if isinstance(tokens, int) else tuple(tokens or ())
    return {"stop_tokens": stop_tokens, "sampling": sampling}


def _read_sampling(generation: Json) -> Sampling | None:
    """As in vLLM, values count without `do_sample`, and a filter that is not given is off."""
    if (samples := read(generation, "do_sample", FLAG, None)) is False:
        return Sampling(temperature=0.0)
    values = {name: read(generation, name, kind, None) for name, kind in _SAMPLING.items()}
    given = {name: max(value, 0) for name, value in values.items() if value is not None}
    return Sampling(**given) if samples or given else None
