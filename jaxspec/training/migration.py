"""Resumes a run that was saved when new heads had other defaults, with the head that it began."""

import dataclasses
from typing import Any

from flax import nnx
from jaxtyping import PRNGKeyArray

from jaxspec.models.heads.base import Head
from jaxspec.models.heads.deepseek_dspark import DeepseekDSpark
from jaxspec.models.heads.deepseek_mtp import DeepseekMTP
from jaxspec.models.heads.dflash import DFlash
from jaxspec.models.heads.dspark import DSpark
from jaxspec.models.heads.eagle3 import Eagle3
from jaxspec.models.language_model import LanguageModel
from jaxspec.training.checkpoints import digest
from jaxspec.training.corpus import Corpus
from jaxspec.training.init_heads import make_head, new_head


def head_digest(head: Head) -> str:
    """Options that the first runs lacked count only where they depart from those runs' meaning."""
    later = []
    if isinstance(head, DFlash) and head.config.layers.sliding_layers:
        later += ["windows from each slot"] * (not head.config.window_from_anchor)
    if isinstance(head, DeepseekMTP):
        later += ["no first embedding"] * head.zero_first_embedding
    return digest((repr(vars(head).get("config")), head, later))


def as_first_released(key: PRNGKeyArray, head: Head, target: LanguageModel, corpus: Corpus) -> Head:
    """What `new_head` or `load_head` then gave in this one's place."""
    if isinstance(head, Eagle3 | DFlash | DeepseekDSpark) and _is_new(key, head, target, corpus):
        changes: dict[str, Any] = {"taps": head.taps_for(target)}
        if isinstance(head, DSpark):
            layers = dataclasses.replace(head.config.layers, window=2)
            changes |= {"layers": layers, "markov_head_type": "rnn"}
        if isinstance(head, DeepseekDSpark):
            changes["num_layers"] = 1
        head = make_head(key, head.kind, target, corpus, changes)
    head = nnx.clone(head)
    if isinstance(head, DFlash):
        head.config = dataclasses.replace(head.config, window_from_anchor=True)
    if isinstance(head, DeepseekMTP):
        head.zero_first_embedding = False
    return head


def _is_new(key: PRNGKeyArray, head: Head, target: LanguageModel, corpus: Corpus) -> bool:
    if not (head.fits(target) and set(head.taps) == set(head.taps_for(target))):
        return False
    return head_digest(head) == head_digest(new_head(key, head.kind, target, corpus))
