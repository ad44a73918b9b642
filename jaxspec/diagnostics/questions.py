"""Reads a benchmark's questions: Spec-Bench's and MT-Bench's JSON lines, or one prompt a line."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from jaxspec.utils.files import numbered_lines

_UNCATEGORISED = "uncategorised"


class Question(NamedTuple):
    """A user's messages, each of which the model answers before the next."""

    turns: tuple[str, ...]
    category: str = _UNCATEGORISED


def read_questions(path: str | os.PathLike[str]) -> list[Question]:
    """A file is JSON lines if it is named so or if its first line starts an object.

    An object has `turns`, a list of messages, or else a `prompt`; and perhaps a `category`.

    Raises:
        ValueError: With the number of the first line that is wrong.
    """
    lines = numbered_lines(path := Path(path))
    if path.suffix.lower() not in (".jsonl", ".json") and not lines[0][1].startswith('{"'):
        return [Question((line,)) for _, line in lines]
    questions = []
    for number, line in lines:
        try:
            questions.append(_parse(line))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return questions


def _parse(line: str) -> Question:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno}: {error.msg}") from None
    turns = entry.get("turns", [entry.get("prompt")]) if isinstance(entry, dict) else None
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
        raise ValueError(f'expected an object with "turns", a list of strings; got {line:.80}')
    if not isinstance(category := entry.get("category") or _UNCATEGORISED, str):
        raise ValueError(f'"category" must be a string; got {category!r:.80}')
    return Question(tuple(turns), category)
