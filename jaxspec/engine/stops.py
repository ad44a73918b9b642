"""Stop sequences and stop strings, which the host looks for in each sequence's output."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxspec.utils import checks

# Tokens decoded ahead of a possible match, since the first few may lose a space or a byte.
_MARGIN = 4


class Stops:
    def __init__(
        self,
        sequences: Iterable[Sequence[int]] | None,
        strings: str | Iterable[str] | None,
        tokenizer: Any,
        vocab_size: int,
    ) -> None:
        self.sequences = [
            checks.token_ids(f"stop_sequences[{i}]", ids, vocab_size).tolist()
            for i, ids in enumerate(() if sequences is None else sequences)
        ]
        self.strings = [strings] if isinstance(strings, str) else list(strings or ())
        if not all(isinstance(string, str) and string for string in self.strings):
            raise ValueError(f"stop_strings must be strings that are not empty; got {strings!r}")
        if self.strings and not hasattr(tokenizer, "decode"):
            raise ValueError(f"stop_strings need a tokenizer; got {tokenizer!r}")
        self.tokenizer = tokenizer
        # A token is at least a byte.
        self.reach = max((len(string.encode()) for string in self.strings), default=0) + _MARGIN

    def __bool__(self) -> bool:
        return bool(self.sequences or self.strings)

    def find(self, output: list[int], num_seen: int) -> int | None:
        """The length of the shortest output, beyond `num_seen` tokens, that holds a stop."""
        ends = range(num_seen + 1, len(output) + 1) if self else ()
        return next((end for end in ends if self._stops_at(output, end)), None)

    def _stops_at(self, output: list[int], end: int) -> bool:
        if any(output[max(end - len(ids), 0) : end] == ids for ids in self.sequences):
            return True
        if not self.strings:
            return False
        tail = output[max(end - self.reach, 0) : end]
        text = self.tokenizer.decode(tail, skip_special_tokens=False)
        return any(string in text for string in self.strings)
