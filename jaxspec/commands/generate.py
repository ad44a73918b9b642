"""Generate text with a target model and a drafter."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import jax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxspec.commands.answers import Answers
from jaxspec.commands.drafts import drafter_maker, num_drafts
from jaxspec.commands.prompts import FILE_HELP, add_file_arguments
from jaxspec.commands.sampling import add_sampling_arguments, choose_sampling
from jaxspec.core.verify_methods import Method
from jaxspec.decoding.limits import check_prompt
from jaxspec.decoding.state import Finish
from jaxspec.drafters.growing import TopKTree
from jaxspec.engine.engine import Engine
from jaxspec.engine.generate import generate
from jaxspec.engine.request import Generation
from jaxspec.utils import checks, meshes
from jaxspec.utils.prompt_files import Record, encode, read_records

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("prompt", nargs="?", help="a user's message, or plain text without a chat template")
    source("--input", metavar="FILE", help=FILE_HELP)
    add("--output", type=Path, metavar="FILE", help="for --input's JSON lines; a run resumes it")
    add_file_arguments(parser)
    add("--target", default=DEFAULT_TARGET, metavar="ID", help="hub id or folder (%(default)s)")
    add(
        "--draft",
        metavar="ID|ngram|suffix|none",
        help=f"a small model or a head ({DEFAULT_DRAFT} for the default target, otherwise ngram)",
    )
    add("--num-drafts", metavar="K|auto", help="drafts a step (auto, unless --tree or --method)")
    add("--tree", type=int, nargs=3, metavar=("TOP_K", "STEPS", "NODES"), help="draft EAGLE's tree")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="the budget (%(default)s)")
    add("--method", choices=get_args(Method), default="auto", help="the verifier (%(default)s)")
    add("--dtype", choices=checks.FLOAT_NAMES, help="(float32 on a CPU, else the checkpoint's)")
    add("--devices", type=int, metavar="N", help="split the target among this many")
    add("--raw", action="store_true", help="continue the prompt without the chat template")
    add("--json", action="store_true", help="print one JSON object instead of streaming")
    add_sampling_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxspec import models  # `doctor` must work where Flax does not import
    from jaxspec.models.checkpoints.checkpoint import Checkpoint

    # Whatever can be checked is checked before any weights are downloaded.
    checks.count("--max-new-tokens", arguments.max_new_tokens, 0)
    key, options = key_from(arguments.seed), _drafter_options(arguments)
    records, is_single = _records(arguments), arguments.input is None
    checkpoint, mesh = Checkpoint(arguments.target), _mesh_of(arguments.devices)
    config, tokenizer = models.load_config(checkpoint), models.load_tokenizer(checkpoint)
    choice = choose_sampling(arguments, config.sampling, checkpoint.generation_config)
    prompts = [encode(tokenizer, record.prompt, arguments.raw) for record in records]
    for record, prompt in zip(records, prompts, strict=True):
        name = "the prompt" if is_single else f"the prompt on line {record.line}"
        check_prompt(name, prompt, config.vocab_size, config.max_length)
    if not is_single:
        chosen = "target", "dtype", "max_new_tokens", "seed", "repetition_penalty"
        settings = [vars(arguments)[name] for name in chosen], choice.sampling
        answers = Answers(prompts, settings, arguments.output)
        if not answers.missing:
            note(f"{arguments.output} has every answer")
            return 0

    draft = arguments.draft or (DEFAULT_DRAFT if arguments.target == DEFAULT_TARGET else "ngram")
    make_drafter = drafter_maker(draft, config, tokenizer, **options)

    if not arguments.raw:
        note_missing_template(tokenizer, arguments.target)
    note(*choice.notes)
    if sys.stderr.isatty():
        print("Loading and compiling...", file=sys.stderr)
    target = models.load(checkpoint, dtype=arguments.dtype, mesh=mesh)

    drafter, report = make_drafter(target), functools.partial(_report, tokenizer)
    each: dict[str, Any] = {"max_new_tokens": arguments.max_new_tokens, "sampling": choice.sampling}
    shared: dict[str, Any] = {"processor": choice.processor, "method": arguments.method}
    if not is_single:
        with Engine(target, drafter, **shared) as engine:
            if count := answers.write(engine, key, report, **each):
                note(f"{count} answers ended early: the target's logits were not finite")
        return int(count > 0)

    decoder = tokenizer.decoder()
    stream = None if arguments.json else _printer(decoder)
    result = generate(key, target, drafter, prompts[0], stream=stream, **each, **shared)
    if arguments.json:
        print(json.dumps(report(result)))
    else:
        print(decoder.flush(), flush=True)
        print(_summary(result), file=sys.stderr)
    return int(result.finish == Finish.BAD_TARGET_ROW)


def key_from(seed: int) -> PRNGKeyArray:
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2**32 - 1; got {seed}")
    return jax.random.key(seed)


def note(*lines: str) -> None:
    for line in lines:
        print(f"jaxspec: {line}", file=sys.stderr)


def note_missing_template(tokenizer: Any, source: str) -> None:
    if tokenizer.chat_template is None:
        note(f"{source} has no chat template, so it gets raw text")


def _records(arguments: argparse.Namespace) -> list[Record]:
    if arguments.input is not None:
        return read_records(arguments.input, field=arguments.field, format=arguments.format)
    if given := [name for name in ("output", "field", "format") if vars(arguments)[name]]:
        raise ValueError(f"--{given[0]} needs --input")
    return [Record.of(arguments.prompt)]


def _mesh_of(count: int | None) -> Mesh | None:
    if count is None:
        return None
    if checks.count("--devices", count, 1) > jax.device_count():
        raise ValueError(f"--devices must be at most the {jax.device_count()} here; got {count}")
    return jax.make_mesh((count,), (meshes.MODEL,))


def _drafter_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {} if arguments.tree is None else {"tree": TopKTree(*arguments.tree)}
    if arguments.num_drafts is not None:
        options["num_drafts"] = num_drafts(arguments.num_drafts)
    elif not options and arguments.method in ("auto", "target_only"):
        options["num_drafts"] = "auto"
    return options


def _printer(decode: Callable[[list[int]], str]) -> Callable[[int, list[int]], None]:
    return lambda _, tokens: print(decode(tokens), end="", flush=True)


def _report(tokenizer: Any, result: Generation) -> dict[str, object]:
    return {
        "text": tokenizer.decode(result.tokens),
        "tokens": result.tokens,
        "mean_accepted_length": result.mean_accepted_length,
        "tokens_per_second": result.tokens_per_second,
        "speedup": result.speedup,
        "finish": result.finish.name.lower(),
        "status": int(result.status),
        "num_steps": result.num_steps,
        "num_drafted": result.num_drafted,
        "num_accepted": result.num_accepted,
    }


def _summary(result: Generation) -> str:
    speedup = "" if result.speedup is None else f"{result.speedup:.1f} times plain decoding, "
    return (
        f"[{len(result.tokens)} tokens, accepted length {result.mean_accepted_length:.2f} per "
        f"target call, {result.tokens_per_second:.1f} tokens/s, {speedup}"
        f"finish: {result.finish.name.lower()}]"
    )
