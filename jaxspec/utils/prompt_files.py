"""The one reader of prompt files: text lines, JSON, JSON lines and CSV. See docs/commands.md."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxspec.utils import checks

Message = dict[str, str]  # a "role" and a "content", as chat templates take them
_Entries = Iterator[tuple[int, Any]]  # each with the number of its first line

FORMATS = "text", "json", "csv"
_SUFFIXES = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_LISTS = "turns", "messages", "conversations"
_PROMPTS = (*_LISTS, "prompt", "question")
_SYSTEM, _ANSWERS = ("system", "system_prompt"), ("completion", "response", "answer")
_ROLES = {role: role for role in ("system", "user", "assistant")}
_ROLES |= {"developer": "system", "human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_STARTS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"])')
_HOLDS_RECORD = re.compile(rf"""[\[{{](.*[{{,])?\s*["']({"|".join(_PROMPTS)})["']\s*:""")
_BLANK, _BLANK_OR_COMMA = re.compile(r"[\s\ufeff]*"), re.compile(r"[\s,]*")


class Record(NamedTuple):
    """One prompt or conversation in a file.

    Attributes:
        messages: The system's, the user's and the assistant's, in order. At least one is the
            user's. A benchmark's `turns` are the user's alone, one after another.
        category: None if it has none.
        line: The number of its first line.
    """

    messages: tuple[Message, ...]
    category: str | None = None
    line: int = 1

    @classmethod
    def of(cls, text: str) -> "Record":
        return cls((_message("user", text),))

    @property
    def prompt(self) -> tuple[Message, ...]:
        """The messages up to the first of the user's that has no answer, or else the last."""
        roles = [message["role"] for message in self.messages]
        asked = [i for i, role in enumerate(roles) if role == "user"]
        end = next((i for i in asked if roles[i + 1 : i + 2] != ["assistant"]), asked[-1])
        return self.messages[: end + 1]


def encode(tokenizer: Any, messages: Sequence[Message], raw: bool = False) -> list[int]:
    """Through the chat template; or, if `raw` or if there is none, joined as plain text."""
    if raw or tokenizer.chat_template is None:
        return tokenizer.encode("".join(message["content"] for message in messages))
    return tokenizer.chat(list(messages))


def read_records(
    path: str | os.PathLike[str], *, field: str | None = None, format: str | None = None
) -> list[Record]:
    """Reads a UTF-8 file of prompts or conversations.

    Args:
        path: The file.
        field: The key or column that holds the prompt, if it is none of the usual ones.
        format: One of `FORMATS`. By default the suffix decides, or else the first line.

    Raises:
        ValueError: With the cause and the number of the first line that is wrong or ambiguous.
    """
    checks.option("format", format, (None, *FORMATS))
    try:
        text = (path := Path(path)).expanduser().read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path} must be UTF-8 text; in line {number}, {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} must be UTF-8 text; it has NUL bytes, as UTF-16 does")
    try:
        format = format or _SUFFIXES.get(path.suffix.lower()) or _format_of(text, field)
        if format == "csv":
            entries = _csv_rows(text, field)
        else:
            entries = _json_values(text) if format == "json" else _lines(text)
        records = [_record(line, entry, field) for line, entry in entries]
    except _LineError as error:
        raise ValueError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not records:
        raise ValueError(f"{path} must have at least one prompt; got none")
    return records


class _LineError(Exception):
    """Its arguments are a line's number, and what is wrong there."""


def _format_of(text: str, field: str | None) -> str:
    """For a file whose name does not say."""
    if _STARTS_JSON.match(text):
        return "json"
    if field is not None:
        return "csv"
    for count, (number, line) in enumerate(_lines(text)):
        cells = {cell.strip('" ').casefold() for cell in re.split("[,;\t]", line)}
        if _HOLDS_RECORD.match(line) or (not count and cells & set(_PROMPTS)):
            other = "json" if _HOLDS_RECORD.match(line) else "csv"
            choices = f"pass --format text or --format {other}"
            raise _LineError(number, f"{line!r:.60} may be a prompt or {other.upper()}; {choices}")
    return "text"


def _lines(text: str) -> _Entries:
    # `splitlines` would also split at U+2028 and form feeds, which a prompt may hold.
    return ((i, line.strip()) for i, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_values(text: str) -> _Entries:
    """The values that follow one another, or the items of a file's one array."""
    values = list(_decoded(text, 0, len(text), _BLANK))
    if len(values) == 1 and isinstance(only := values[0][1], list) and not _is_conversation(only):
        return _decoded(text, text.index("[") + 1, text.rindex("]"), _BLANK_OR_COMMA)
    return iter(values)


def _decoded(text: str, start: int, end: int, gap: re.Pattern[str]) -> _Entries:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (found := gap.match(text, start)) and (start := found.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _LineError(line, f"not valid JSON: {error}") from None
        yield line, value


def _csv_rows(text: str, field: str | None) -> _Entries:
    """Each row by its columns' names. The separator is the one that gives a prompt's column."""
    wanted = _PROMPTS if field is None else (field,)
    known = {name.casefold(): name for name in (*_SYSTEM, *_ANSWERS, "category", *wanted)}
    for separator in "\t,;":  # tabs first, so that a lone column keeps its commas
        try:
            number, header = next(rows := _cells(text, separator), (1, []))
        except _LineError:  # quotes that end at another separator
            continue
        names = [known.get(cell.casefold(), cell) for cell in header]
        if set(names) & set(wanted):
            break
    else:
        for number, line in _lines(text):
            raise _LineError(number, f"expected a header with {_choices(field)}; got {line!r:.80}")
        return
    if twice := [name for name in known.values() if names.count(name) > 1]:
        raise _LineError(number, f'several columns are named "{twice[0]}"')
    for number, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            counts = f"the header has {len(names)} cells, and this row {len(cells)}"
            raise _LineError(number, f"{counts}; quote text that holds {separator!r} or a newline")
        if cells != header:  # files that were joined repeat it
            row = dict(zip(names, cells, strict=False))
            yield number, row | {x: _cell_value(number, x, row[x]) for x in wanted if row.get(x)}


def _cells(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a prompt may be a whole book
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                yield number, [cell.strip(" \xa0\ufeff") for cell in row]
            number = rows.line_num + 1
    except csv.Error as error:
        raise _LineError(number, f"not valid CSV, so check its quotes: {error}") from None


def _cell_value(line: int, name: str, cell: str) -> Any:
    """A cell holds a conversation as JSON."""
    if name not in _LISTS and not re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", cell):
        return cell
    try:
        return json.loads(cell)
    except json.JSONDecodeError as error:
        raise _LineError(line, f'"{name}" is not valid JSON: {error.msg} in {cell!r:.60}') from None


def _record(line: int, entry: Any, field: str | None) -> Record:
    if not isinstance(entry, dict):  # a bare prompt or conversation
        entry = {"prompt": entry}
    try:
        messages = _conversation(entry, field)
    except ValueError as error:
        raise _LineError(line, str(error)) from None
    if not isinstance(category := entry.get("category") or None, str | None):
        raise _LineError(line, f'"category" must be a string; got {category!r:.80}')
    return Record(tuple(messages), category, line)


def _conversation(entry: dict[str, Any], field: str | None) -> list[Message]:
    present = [name for name in (_PROMPTS if field is None else [field]) if name in entry]
    if not present:
        raise ValueError(f"expected {_choices(field)}; got the fields {list(entry)!s:.200}")
    if not (names := [name for name in present if entry[name] not in (None, "", [])]):
        raise ValueError(f'"{present[0]}" is empty')
    messages, *others = (_messages(name, entry[name]) for name in names)
    # Data sets often repeat a conversation's first message as "prompt".
    for name, other in zip(names[1:], others, strict=True):
        if any(message not in messages for message in other):
            raise ValueError(f'"{names[0]}" and "{name}" differ; choose one with --field')
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise ValueError(f'"{names[0]}" has no message from the user')

    def beside(role: str, keys: Sequence[str]) -> list[Message]:
        texts = [entry[key] for key in keys if key != field and isinstance(entry.get(key), str)]
        return [_message(role, text) for text in texts if text and role not in roles][:1]

    answer = beside("assistant", _ANSWERS) if roles.count("user") == 1 else []
    return [*beside("system", _SYSTEM), *messages, *answer]


def _messages(name: str, value: Any) -> list[Message]:
    if _is_conversation(value):
        return [_parse_message(item) for item in value]
    are_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if name == "turns":
        if are_texts:
            return [_message("user", text) for text in value]
        raise ValueError(f'expected an object with "turns", a list of strings; got {value!r:.80}')
    if are_texts:
        raise ValueError(
            f"{value!r:.60} may be several prompts or one conversation; give each prompt a "
            'record of its own, or name the list "turns"'
        )
    if name in _LISTS or not isinstance(value, str):
        expected = "a list of messages" if name in _LISTS else "a string or a list of messages"
        raise ValueError(f'"{name}" must be {expected}; got {value!r:.80}')
    return [_message("user", value)]


def _is_conversation(value: Any) -> bool:
    match value:
        case [{"role": _, "content": _} | {"from": _, "value": _}, *_]:
            return True
    return False


def _parse_message(item: Any) -> Message:
    """From OpenAI's shape or ShareGPT's."""
    match item:
        case {"tool_calls": [_, *_]}:
            raise ValueError("tool calls are not supported")
        case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
            if role.casefold() not in _ROLES:
                raise ValueError(f"a role must be one of {', '.join(_ROLES)}; got {role!r:.40}")
            parts = content if isinstance(content, list) else [content]
            texts: Any = [part.get("text") if isinstance(part, dict) else part for part in parts]
            if all(isinstance(text, str) for text in texts):
                return _message(_ROLES[role.casefold()], "\n".join(texts))
    raise ValueError(f'a message must have a "role" and a "content" of text; got {item!r:.80}')


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _choices(field: str | None) -> str:
    usual = ", ".join(map(json.dumps, _PROMPTS))
    return f"one of {usual}, or another that --field names" if field is None else f'"{field}"'
