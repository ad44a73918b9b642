"""The commands' sampling: the checkpoint's own, but for the values that options replace."""

import argparse
import dataclasses
from typing import Any, NamedTuple

from jaxspec.core.sampling_params import Sampling
from jaxspec.processors import penalties
from jaxspec.protocols import Processor

_PENALTY = "repetition_penalty"
# By their names in `generation_config.json`, with the values that a command starts from.
_DEFAULTS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, _PENALTY: 1.0}
# Other keys there that change the text, with the value that does not.
_NOT_APPLIED = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


class Choice(NamedTuple):
    sampling: Sampling
    processor: Processor | None
    notes: list[str]  # for the user, on what came from the checkpoint


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    about = "By default as the target's generation_config.json asks, or else greedy."
    add = parser.add_argument_group("sampling", about).add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy")
    add("--top-k", type=int, metavar="K", help="0 keeps all")
    add("--top-p", type=float, metavar="P", help="1 keeps all")
    add("--min-p", type=float, metavar="P", help="0 keeps all")
    add("--repetition-penalty", type=float, metavar="R", help="counts the prompt too; 1 is none")
    add("--seed", type=int, default=0, metavar="S", help="(%(default)s)")


def choose_sampling(
    arguments: argparse.Namespace, own: Sampling | None, generation: dict[str, Any]
) -> Choice:
    """`own` is the checkpoint's sampling, and `generation` the file that it came from."""
    from jaxspec.models.checkpoints.config_keys import POSITIVE, read  # it imports Flax

    given = {name: value for name in _DEFAULTS if (value := vars(arguments)[name]) is not None}
    advised = {} if own is None else dataclasses.asdict(own)
    if (penalty := read(generation, _PENALTY, POSITIVE, None)) is not None:
        advised[_PENALTY] = penalty
    values = _DEFAULTS | advised | given
    has_effect = _DEFAULTS if values["temperature"] else [_PENALTY]
    followed = [
        f"--{name.replace('_', '-')} {values[name]}"
        for name in has_effect
        if name not in given and values[name] != _DEFAULTS[name]
    ]
    notes = [f"following generation_config.json: {' '.join(followed)}"] if followed else []
    if rest := [key for key, off in _NOT_APPLIED.items() if generation.get(key) not in (None, off)]:
        notes.append(f"not applied from generation_config.json: {', '.join(rest)}")
    penalty = values.pop(_PENALTY)
    processor = None if penalty == 1 else penalties(repetition=penalty, count_prompt=True)
    return Choice(Sampling(**values), processor, notes)
