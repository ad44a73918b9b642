"""What the commands' `--draft` and `--num-drafts` mean."""

import functools
from collections.abc import Callable
from typing import Any

from jaxspec.decoding.lengths import NumDrafts, check_num_drafts
from jaxspec.drafters.lookup import NGramDrafter, SuffixDrafter

_WITHOUT_WEIGHTS: dict[str, Any] = {
    "ngram": NGramDrafter,
    "suffix": SuffixDrafter,
    "none": lambda **_: None,
}


def num_drafts(text: str) -> NumDrafts:
    return check_num_drafts(int(text) if text.lstrip("-").isdecimal() else text, "--num-drafts")


def drafter_maker(draft: str, config: Any, tokenizer: Any, **options: Any) -> Callable[[Any], Any]:
    """Checks what it can without weights. Gives a function from the target to the drafter."""
    from jaxspec import models  # `doctor` must work where Flax does not import
    from jaxspec.models.checkpoints.checkpoint import Checkpoint
    from jaxspec.models.heads.loading import holds_draft_model

    if draft in _WITHOUT_WEIGHTS:
        if "tree" in options:
            raise ValueError(f"--tree needs a model or a head to draft with; got {draft}")
        return lambda _: _WITHOUT_WEIGHTS[draft](**options)
    if holds_draft_model(checkpoint := Checkpoint(draft), config):
        models.load_config(checkpoint)
        tokenizer.check_shares_ids(models.load_tokenizer(checkpoint))
    return functools.partial(models.load_drafter, checkpoint, **options)
