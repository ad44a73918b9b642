"""Measure drafters against plain decoding, on Spec-Bench, MT-Bench or your own prompts."""

import argparse
import io
import json
from pathlib import Path

from jaxspec.commands.drafts import drafter_maker, num_drafts
from jaxspec.commands.generate import DEFAULT_TARGET, key_from, note, note_missing_template
from jaxspec.commands.prompts import FILE_HELP, add_file_arguments
from jaxspec.commands.sampling import add_sampling_arguments, choose_sampling
from jaxspec.diagnostics.evaluation import check_lengths, evaluate
from jaxspec.diagnostics.questions import read_questions
from jaxspec.diagnostics.reports import new_figure
from jaxspec.utils import checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("questions", type=Path, help=FILE_HELP)
    add_file_arguments(parser)
    add("--target", default=DEFAULT_TARGET, metavar="ID", help="hub id or folder (%(default)s)")
    add("--draft", nargs="+", action="extend", required=True, metavar="ID|ngram|suffix")
    add("--num-drafts", metavar="K|auto", help="drafts a step (each drafter's default)")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="a turn (%(default)s)")
    add("--json", action="store_true", help="print a JSON list instead of the table")
    add("--plot", type=Path, metavar="FILE", help="save a plot, in the format of its suffix")
    add_sampling_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from jaxspec import models  # `doctor` must work where Flax does not import
    from jaxspec.models.checkpoints.checkpoint import Checkpoint

    # Whatever can fail does so before any weights are loaded.
    questions = read_questions(arguments.questions, field=arguments.field, format=arguments.format)
    key, checkpoint = key_from(arguments.seed), Checkpoint(arguments.target)
    budget = checks.count("--max-new-tokens", arguments.max_new_tokens, 1)
    options = {"num_drafts": num_drafts(arguments.num_drafts)} if arguments.num_drafts else {}
    if plot := arguments.plot and arguments.plot.expanduser():
        new_figure()[0].savefig(io.BytesIO(), format=plot.suffix[1:] or None)
        if not plot.parent.is_dir():
            raise ValueError(f"--plot must be in a folder that exists; got {plot}")
    config, tokenizer = models.load_config(checkpoint), models.load_tokenizer(checkpoint)
    choice = choose_sampling(arguments, config.sampling, checkpoint.generation_config)
    check_lengths(questions, tokenizer, config.max_length, budget)
    makers = {name: drafter_maker(name, config, tokenizer, **options) for name in arguments.draft}
    note_missing_template(tokenizer, arguments.target)
    note(*choice.notes)

    target = models.load(checkpoint)
    drafters = {name: make(target) for name, make in makers.items()}
    found = evaluate(
        key,
        target,
        tokenizer,
        drafters,
        questions,
        max_new_tokens=budget,
        sampling=choice.sampling,
        processor=choice.processor,
        progress=True,
    )
    print(json.dumps([score._asdict() for score in found.scores]) if arguments.json else found)
    if plot:
        found.plot().savefig(plot)
    return 0
