"""`generate --input`: answers a file of prompts as JSON lines, and goes on where a run stopped."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxspec.decoding.state import Finish
from jaxspec.engine.engine import Engine
from jaxspec.engine.request import Generation

_LINE_START = b'{"index": '


class Answers:
    """Each line has its prompt's `index`, and a `digest` of that prompt and of the settings.

    Attributes:
        missing: The indices that `path` has no answer for.
    """

    def __init__(self, prompts: Sequence[list[int]], settings: Any, path: Path | None) -> None:
        self.prompts, self.path = prompts, path
        self.digests = [
            hashlib.sha256(repr((settings, prompt)).encode()).hexdigest()[:16] for prompt in prompts
        ]
        found = set() if path is None else self._read(path)
        self.missing = [index for index in range(len(prompts)) if index not in found]

    def write(
        self,
        engine: Engine,
        key: PRNGKeyArray,
        report: Callable[[Generation], dict[str, Any]],
        **options: Any,
    ) -> int:
        """Gives the number of answers that ended on logits that were not finite."""
        # An answer's key depends on its index alone, and so not on where a run stopped.
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.array(self.missing))
        prompts, total = [self.prompts[index] for index in self.missing], len(self.prompts)
        requests = engine.add_batch(keys, prompts, last=True, **options)
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self.path.open("a")) if self.path else sys.stdout
            bar = stack.enter_context(
                tqdm(total=total, initial=total - len(prompts), unit="prompt")
            )
            while engine.busy:
                for request in filter(lambda request: request.done, engine.step()):
                    index = self.missing[request.index]
                    answer = {"index": index, **report(request.result())}
                    print(
                        json.dumps(answer | {"digest": self.digests[index]}), file=file, flush=True
                    )
                    bar.update()
        return sum(request.finish == Finish.BAD_TARGET_ROW for request in requests)

    def _read(self, path: Path) -> set[int]:
        """Also removes a last line that was cut off, and fails now if it cannot be written."""
        path.touch()
        *lines, rest = (contents := path.read_bytes()).split(b"\n")
        found = set()
        for number, line in enumerate(lines, 1):
            try:
                answer = json.loads(line)
                is_ours = self.digests[answer["index"]] == answer["digest"]
            except (ValueError, LookupError, TypeError):
                is_ours = False
            if not is_ours:
                raise _foreign(path, number)
            found.add(answer["index"])
        if not _LINE_START.startswith(rest[: len(_LINE_START)]):
            raise _foreign(path, len(lines) + 1)
        with path.open("r+b") as file:
            file.truncate(len(contents) - len(rest))
        return found


def _foreign(path: Path, number: int) -> ValueError:
    return ValueError(
        f"{path}, line {number}: this is no answer to these prompts with these options; "
        "choose another --output"
    )
