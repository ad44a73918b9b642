"""Compares drafters with plain decoding as Spec-Bench does (Xia et al., 2024): at batch 1."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from tqdm import tqdm

from jaxspec.core.sampling_params import Sampling
from jaxspec.decoding.state import Finish
from jaxspec.diagnostics.questions import Question
from jaxspec.diagnostics.reports import new_figure
from jaxspec.engine.generate import generate
from jaxspec.protocols import Drafter, Model, Processor
from jaxspec.utils import checks
from jaxspec.utils.prompt_files import encode

ALL = "all"


class Score(NamedTuple):
    """One drafter on one category. Standard errors are over the questions; None if there is one."""

    draft: str
    category: str
    num_questions: int
    mean_accepted_length: float
    accepted_length_error: float | None
    speedup: float
    speedup_error: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """Print it for a table. With several categories, each drafter's last score is for "all"."""

    scores: list[Score]

    def plot(self) -> Any:
        figure, both = new_figure()
        names = list(dict.fromkeys(score.draft for score in self.scores))
        bars = {}
        for number, name in enumerate(names):
            _, categories, _, *values = zip(
                *(s for s in self.scores if s.draft == name), strict=True
            )
            places, height = np.arange(len(categories)), 0.8 / len(names)
            for axes, means, errors in zip(both, values[::2], values[1::2], strict=True):
                shifted = places - 0.4 + height * (number + 0.5)
                bars[name] = axes.barh(shifted, means, height, xerr=np.array(errors, float))
                axes.set_yticks(places, categories, parse_math=False)
        labels = "tokens per target call", "speed over plain decoding"
        for axes, label in zip(both, labels, strict=True):
            axes.axvline(1, color="C7", linestyle=":")
            axes.set(xlabel=label, yinverted=True)
        figure.set_figheight(2 + len(self.scores) / 5)
        for text in figure.legend(bars.values(), names, loc="outside upper center").get_texts():
            text.set_parse_math(False)
        return figure

    def __repr__(self) -> str:
        def shown(mean: float, error: float | None) -> str:
            return f"{mean:.2f}" + ("" if error is None else f" ± {error:.2f}")

        rows = [("drafter", "category", "questions", "accepted length", "speed-up")]
        rows += [(*s[:2], str(s[2]), shown(*s[3:5]), shown(*s[5:])) for s in self.scores]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def evaluate(
    key: PRNGKeyArray,
    target: Model,
    tokenizer: Any,
    drafters: Mapping[str, Drafter],
    questions: Sequence[Question],
    *,
    max_new_tokens: int = 128,
    sampling: Sampling = Sampling(temperature=0.0),
    processor: Processor | None = None,
    progress: bool = False,
) -> Evaluation:
    """Each drafter's accepted length, and its tokens a second over plain decoding's.

    Times include reading the prompt, and not compiling. A later turn follows the question's own
    answer or else plain decoding's, so that every drafter gets the same prompts.

    Args:
        key: Is split among the turns.
        target: The model to decode.
        tokenizer: From `models.load_tokenizer`. Without a chat template, turns are joined as text.
        drafters: By name.
        questions: From `read_questions`.
        max_new_tokens: For each turn.
        sampling: Temperature and filters.
        processor: Changes the target's logits first.
        progress: Show a progress bar.
    """
    checks.count("the number of questions", len(questions), 1)
    checks.count("max_new_tokens", max_new_tokens, 1)
    check_lengths(questions, tokenizer, target.max_length, max_new_tokens)
    everyone = [None, *drafters.values()]
    totals = np.zeros((len(everyone), len(questions), 3))  # tokens, steps, seconds
    turns = [
        (i, turn) for i, question in enumerate(questions) for turn in range(len(question.turns))
    ]
    options: dict[str, Any] = {"sampling": sampling, "processor": processor}
    answers: dict[int, list[str]] = defaultdict(list)
    for count, (number, turn) in enumerate(tqdm(turns, unit="turn", disable=not progress)):
        prompt = encode(tokenizer, questions[number].messages(answers[number]))
        own_key = jax.random.fold_in(key, count)
        for row, drafter in zip(totals, everyone, strict=True):
            run = functools.partial(generate, own_key, target, drafter, prompt, **options)
            if not count:  # a program's first run is slow
                run(max_new_tokens=max_new_tokens, stream=lambda *_: Finish.CANCELLED)
            result = run(max_new_tokens=max_new_tokens)
            row[number] += (
                len(result.tokens),
                result.num_steps,
                result.seconds + result.prefill_seconds,
            )
            if len(answers[number]) == turn:
                answers[number].append(tokenizer.decode(result.tokens))

    categories = np.array([question.category for question in questions])
    groups = {name: categories == name for name in dict.fromkeys(categories.tolist())}
    groups |= {ALL: np.ones(len(questions), bool)} if len(groups) > 1 else {}
    return Evaluation(
        [
            _score(name, category, own[chosen], totals[0, chosen])
            for name, own in zip(drafters, totals[1:], strict=True)
            for category, chosen in groups.items()
        ]
    )


def check_lengths(
    questions: Sequence[Question], tokenizer: Any, max_length: int | None, budget: int
) -> None:
    """Refuses, before any work is done, a conversation that might outgrow the model."""
    for number, question in enumerate(questions, 1):
        messages = question.messages([""] * (len(question.turns) - 1))
        num_answers = len(messages) - len(question.turns) - sum(map(len, question.context))
        size = len(encode(tokenizer, messages)) + budget * num_answers
        if max_length is not None and size >= max_length:
            raise ValueError(
                f"question {number} is too long: its last turn may follow {size} tokens, and the "
                f"target holds {max_length}"
            )


def _score(
    name: str, category: str, own: Float[np.ndarray, "n 3"], plain: Float[np.ndarray, "n 3"]
) -> Score:
    accepted = ratio_of_sums([own[:, 0]], [own[:, 1]])
    speedup = ratio_of_sums([own[:, 0], plain[:, 2]], [own[:, 2], plain[:, 0]])
    return Score(name, category, len(own), *accepted, *speedup)


def ratio_of_sums(above: list[np.ndarray], below: list[np.ndarray]) -> tuple[float, float | None]:
    """A ratio of products of sums over the questions, with its delta-method standard error."""
    ratio = float(np.prod(np.sum(above, axis=1)) / np.prod(np.sum(below, axis=1)))
    shares = sum(x / x.mean() for x in above) - sum(x / x.mean() for x in below)
    count = len(above[0])
    return ratio, ratio * float(np.std(shares, ddof=1)) / count**0.5 if count > 1 else None
