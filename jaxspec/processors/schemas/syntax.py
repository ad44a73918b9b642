"""Parses a schema's regular expression. Python's `re` says what each single character may be."""

import functools
import re
from typing import Any

import numpy as np

from jaxspec.processors.schemas.grammar import Bits

CODE_POINTS = 0x110000

_TOKEN = re.compile(
    r"""\[\^?\]?(?:\\.|[^]\\])*\]
    | \\(?:[pPux]\{[^}]*\} | [pP]. | x.. | u.{4} | U.{8} | 0[0-7]{0,2} | .)
    | \((?:\?(?:[=!] | P?<\w+> | [is]*: | [is]+\) | ))?
    | (?:[*+?] | \{\d+\} | \{\d*,\d*\})\??
    | .""",
    re.VERBOSE | re.DOTALL,
)
_REPEAT = re.compile(r"([*+?]|\{\d+\}|\{\d*,\d*\})\??")
_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_UNSUPPORTED = re.compile(r"\(\?|\\[bBk1-9]|\[.*\[:\w+:\]")

# One of ("chars", atom), ("sequence", *parts), ("choice", *parts), ("repeat", part, low, high),
# ("look", part, is_required), ("begin",) and ("end",). An atom is the pattern of one character.
Syntax = tuple[Any, ...]


def parse(pattern: str, is_ascii: bool) -> Syntax:
    """`is_ascii` reads it as ECMA-262 does, and otherwise it is read as Python does."""
    tokens = [*_TOKEN.findall(pattern), ")"][::-1]

    def refusal(cause: str) -> ValueError:
        return ValueError(f"the schema's pattern {pattern!r:.80} {cause}")

    def group(flags: str) -> Syntax:
        choices: list[list[Syntax]] = [[]]
        while tokens and (token := tokens.pop()) != ")":
            sequence = choices[-1]
            if token == "|":
                choices.append([])
            elif repeat := _REPEAT.fullmatch(token):
                counts = _COUNTS.get(repeat[1], repeat[1])[1:-1].split(",")
                low, high = int(counts[0] or 0), int(counts[-1]) if counts[-1] else None
                if not sequence or sequence[-1][0] == "repeat" or (high is not None and high < low):
                    raise refusal(f"is malformed at {token!r}")
                sequence.append(("repeat", sequence.pop(), low, high))
            elif re.fullmatch(r"\(\?[is]+\)", token):
                flags += token[2:-1]
            else:
                sequence.append(item(token, flags))
        return ("choice", *(("sequence", *each) for each in choices))

    def item(token: str, flags: str) -> Syntax:
        if token == "(?" or (token[0] != "(" and _UNSUPPORTED.match(token)):
            raise refusal(
                "needs look-behind, back-references, word boundaries, POSIX classes or flags "
                "other than i and s, which are not supported"
            )
        if token[0] == "(":
            inside = group(flags + (token[2:-1] if token[-1] == ":" else ""))
            if not tokens:
                raise refusal("is malformed: a group is not closed")
            return ("look", inside, token == "(?=") if token in ("(?=", "(?!") else inside
        if token in ("^", r"\A"):
            return ("begin",)
        if token == "$" and not is_ascii:
            return ("look", ("sequence", ("repeat", ("chars", "\n"), 0, 1), ("end",)), True)
        if token in ("$", r"\z", r"\Z"):
            return ("end",)
        if token == "." and is_ascii and "s" not in flags:
            token = r"[^\n\r\u2028\u2029]"
        token = re.sub(r"\\[ux]\{([0-9a-fA-F]+)\}|\\.", _python_escape, token)
        if is_ascii and re.search(r"\\[dDsSwW]", token) and "\\p" not in token.lower():
            flags += "a"
        atom = f"(?{flags}:{token})" if flags else token
        try:
            _compiled(atom)
        except re.error as error:
            raise refusal(f"is malformed at {token!r}: {error.msg}") from None
        return ("chars", atom)

    syntax = group("")
    if tokens:
        raise refusal("is malformed at ')'")
    return syntax


def _python_escape(escape: re.Match[str]) -> str:
    return rf"\U{escape[1]:0>8}" if escape[1] else escape[0]


def _compiled(atom: str) -> Any:
    # Only `regex` knows Unicode's properties, and only `re` has the classes of Python's validators.
    if "\\p" not in atom.lower():
        return re.compile(f"(?:{atom})+")
    import regex

    try:
        return regex.compile(f"(?:{atom})+")
    except regex.error as error:
        raise re.error(error.msg) from None


@functools.lru_cache(256)
def characters_of(atom: str) -> Bits:
    if len(atom) == 1 and atom != ".":
        return 1 << ord(atom)
    every = np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    found = np.zeros(CODE_POINTS, bool)
    for run in _compiled(atom).finditer(every):
        found[run.start() : run.end()] = True
    return int.from_bytes(np.packbits(found, bitorder="little").tobytes(), "little")
