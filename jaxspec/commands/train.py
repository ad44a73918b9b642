"""Distil draft heads from a target's own generations. The same command resumes a stopped run."""

import argparse
import random
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from jaxspec.commands.generate import DEFAULT_DRAFT, key_from, note_missing_template
from jaxspec.commands.prompts import FILE_HELP, add_file_arguments
from jaxspec.utils import checks
from jaxspec.utils.prompt_files import Record, encode, read_records
from jaxspec.utils.training_defaults import LENGTH, STEPS, TEXTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kinds", nargs="+", metavar="KIND", help="of head, such as eagle3; several share the texts")
    add("--out", type=Path, required=True, metavar="FOLDER", help="each is saved in FOLDER/KIND")
    add("--target", default=DEFAULT_DRAFT, metavar="ID", help="hub id or folder (%(default)s)")
    add("--prompts", type=Path, metavar="FILE", help=f"{FILE_HELP} (a built-in mix)")
    add_file_arguments(parser)
    add("--texts", type=int, metavar="N", help=f"to generate ({TEXTS}, or all of a longer FILE)")
    add("--length", type=int, default=LENGTH, metavar="N", help="tokens in each (%(default)s)")
    add("--steps", type=int, default=STEPS, metavar="N", help="of training (%(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="(%(default)s)")


def run(arguments: argparse.Namespace) -> int:
    from jaxspec import models, training  # `doctor` must work where Flax does not import
    from jaxspec.models.heads.loading import vacant_folder
    from jaxspec.training.recording import record_in_slices

    # Whatever can fail does so before the long part.
    key, kinds = key_from(arguments.seed), list(dict.fromkeys(arguments.kinds))
    for kind in kinds:
        checks.option("KIND", kind, training.KINDS)
    checks.count("--steps", arguments.steps, 1)
    texts = _choose_texts(arguments)
    note_missing_template(tokenizer := models.load_tokenizer(arguments.target), arguments.target)
    prompts = _encode(tokenizer, texts, arguments.length, arguments.prompts)
    target = models.load(arguments.target, fp8=False)
    taps = {tap for kind in kinds for tap in training.taps_for(kind, target)}
    out = arguments.out.expanduser()
    checkpoints = out / f"{'-'.join(sorted(kinds))}.checkpoints"

    def is_saved(kind: str) -> bool:
        """A stopped run may have saved some of its heads already."""
        return (checkpoints / kind / "saved").exists() and (out / kind / "config.json").exists()

    unsaved = [kind for kind in kinds if not is_saved(kind)]
    for kind in unsaved:
        vacant_folder(out / kind)
    if any(checkpoints.glob("*/*")):
        print(f"resuming from {checkpoints}")

    def options(name: str) -> dict[str, Any]:
        return {"checkpoint": checkpoints / name, "progress": True}

    try:
        started, length = time.perf_counter(), arguments.length
        corpus = record_in_slices(key, target, prompts, taps, length=length, **options("corpus"))
        print(f"generated {corpus.generated.sum()} tokens in {time.perf_counter() - started:.0f} s")
        for kind in kinds:
            started, head = time.perf_counter(), training.new_head(key, kind, target, corpus)
            head = training.distil(
                key, head, target, corpus, steps=arguments.steps, **options(kind)
            )
            if kind in unsaved:
                models.save_head(head, out / kind)
                (checkpoints / kind / "saved").touch()
            seconds = time.perf_counter() - started
            print(f"trained {kind} in {seconds:.0f} s; use --draft {out / kind}")
    except KeyboardInterrupt:
        print(f"stopped; the same command resumes from {checkpoints}", file=sys.stderr)
        raise
    shutil.rmtree(checkpoints)
    return 0


def _choose_texts(arguments: argparse.Namespace) -> list[Record]:
    """One prompt for each text to generate. Too few prompts are repeated."""
    from jaxspec.training.prompts import default_prompts

    path, count = arguments.prompts, arguments.texts
    if path is not None:
        prompts = read_records(path, field=arguments.field, format=arguments.format)
    elif arguments.field or arguments.format:
        raise ValueError("--field and --format need --prompts")
    else:
        prompts = [Record.of(text) for text in default_prompts()]
    if count is None:
        count = TEXTS if path is None else max(len(prompts), TEXTS)
    used = min(checks.count("--texts", count, 1), len(prompts))
    source = "built-in prompts" if path is None else f"prompts in {path}"
    print(f"generating {count} texts from {used} of the {len(prompts)} {source}")
    if path is not None:  # it may be sorted by topic; the built-in prompts come shuffled
        prompts = random.Random(arguments.seed).sample(prompts, used)
    return [prompts[i % used] for i in range(count)]


def _encode(tokenizer: Any, texts: list[Record], length: int, path: Path | None) -> list[list[int]]:
    prompts = [encode(tokenizer, text.prompt) for text in texts]
    size, text = max(zip(map(len, prompts), texts, strict=True), key=lambda pair: pair[0])
    if size >= length:
        prompt = repr(text.prompt[-1]["content"][:60])
        prompt += "" if path is None else f" in {path}, line {text.line}"
        raise ValueError(
            f"--length must exceed the {size} tokens of the prompt {prompt}; got {length}"
        )
    return prompts
