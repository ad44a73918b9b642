"""A benchmark's questions, such as Spec-Bench's and MT-Bench's."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from jaxspec.utils.prompt_files import Message, Record, read_records

_UNCATEGORISED = "uncategorised"


class Question(NamedTuple):
    """A user's messages, each of which the model answers before the next.

    Attributes:
        context: Empty, or for each turn the other messages that come just before it: a system
            prompt, or a given answer to the turn before, which then replaces the model's.
    """

    turns: tuple[str, ...]
    category: str = _UNCATEGORISED
    context: tuple[tuple[Message, ...], ...] = ()

    def messages(self, answers: Sequence[str]) -> list[Message]:
        """The conversation up to the turn that follows the model's `answers`."""
        messages: list[Message] = []
        for number, turn in enumerate(self.turns[: len(answers) + 1]):
            given = self.context[number] if self.context else ()
            if number and all(message["role"] != "assistant" for message in given):
                messages.append({"role": "assistant", "content": answers[number - 1]})
            messages += [*given, {"role": "user", "content": turn}]
        return messages


def read_questions(
    path: str | os.PathLike[str], *, field: str | None = None, format: str | None = None
) -> list[Question]:
    """Reads text lines, JSON, JSON lines or CSV, in any of the shapes in docs/commands.md.

    Args:
        path: The file.
        field: The key or column that holds the prompt, if it is none of the usual ones.
        format: "text", "json" or "csv". By default the suffix decides, or else the first line.

    Raises:
        ValueError: With the cause and the number of the first line that is wrong or ambiguous.
    """
    return [_question(record) for record in read_records(path, field=field, format=format)]


def _question(record: Record) -> Question:
    messages = record.messages
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    context = tuple(messages[i + 1 : j] for i, j in zip([-1, *asked], asked, strict=False))
    turns = tuple(messages[i]["content"] for i in asked)
    return Question(turns, record.category or _UNCATEGORISED, context if any(context) else ())
