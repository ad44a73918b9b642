"""The options of DFlash, which DSpark and DFlash 2 add to, in each of their published layouts."""

import dataclasses
from typing import Any, ClassVar, Self

from jaxspec.models.checkpoints.checkpoint import CheckpointError
from jaxspec.models.checkpoints.config_keys import (
    COUNT,
    FLAG,
    SIZE,
    Json,
    Kind,
    check_options,
    integer_from,
    list_of,
    read,
    section,
)
from jaxspec.models.heads.config import VERSION, layers_to_json, read_layers
from jaxspec.models.llama.config import FIXED, LlamaConfig

_FIXED = {key: value for key, value in FIXED.items() if key != "is_causal"} | {
    "shift_label": False,
    "use_aux_hidden_state": True,
    "attention_mode": "gqa",
    "attention_value_scale": 1,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "projector_type": None,
    "markov_rank": 0,
}
# The other keys of `dflash_config` that are understood. The last is only for training.
_NESTED = (
    *("block_size", "mask_token_id", "num_target_layers", "target_layer_ids", "sample_from_anchor"),
    *("is_causal", "causal", "use_swa", "swa_window_size", "window_from_anchor"),
    "confidence_head_alpha",
)


@dataclasses.dataclass(frozen=True)
class DFlashConfig:
    """The block is as in `Block`.

    Attributes:
        causal_layers: Those in which a slot sees no later slot.
        draft_vocab_size: None borrows the target's output layer.
        window_from_anchor: Whether every slot of a sliding layer sees the `window` positions before
            the anchor, as `speculators` trains. Otherwise a window counts from each slot and
            includes it, as in vLLM and SGLang.
    """

    architecture: ClassVar[str] = "DFlashDraftModel"
    # A subclass's own fields, which have the same names in `config.json`.
    extra_keys: ClassVar[dict[str, Kind]] = {}
    fixed_keys: ClassVar[Json] = {}

    layers: LlamaConfig
    taps: tuple[int, ...]
    num_target_layers: int | None
    block_size: int
    mask_token: int
    from_anchor: bool = False
    causal_layers: tuple[int, ...] = ()
    draft_vocab_size: int | None = None
    own_embedding: bool = False
    window_from_anchor: bool = dataclasses.field(default=False, repr=False, kw_only=True)

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        nested = section(saved, "dflash_config")
        fixed = {k: v for k, v in (_FIXED | cls.fixed_keys).items() if k not in cls.extra_keys}
        check_options(saved, fixed)
        unknown = [key for key in nested if key not in (*_NESTED, *cls.extra_keys)]
        check_options(nested, {key: fixed.get(key) for key in unknown})
        options = saved | nested
        for key in cls.extra_keys.keys() & saved.keys():
            if saved[key] not in (None, options[key]):
                raise CheckpointError(
                    f"{key} is {saved[key]!r}, and {options[key]!r} inside dflash_config"
                )
        layers, causal_layers = _read_attention(saved, options)
        depth = read(options, "num_target_layers", SIZE, None)
        if (mask := read(options, "mask_token_id", COUNT)) >= layers.vocab_size:
            raise CheckpointError(f"mask_token_id must be below {layers.vocab_size}; got {mask}")
        if read(saved, "target_hidden_size", SIZE, None) not in (None, layers.hidden_size):
            raise CheckpointError(f"target_hidden_size must be the head's {layers.hidden_size}")
        usual = not read(options, "dspark_bonus_anchor", FLAG, not cls.from_anchor)
        from_anchor = read(options, "sample_from_anchor", FLAG, usual)
        own = {k: read(options, k, kind, getattr(cls, k)) for k, kind in cls.extra_keys.items()}
        if layers.sliding_layers:
            # A head that jaxspec saved without this key counted from its anchor.
            was_trained_so = VERSION in saved or "transformer_layer_config" in saved
            own["window_from_anchor"] = read(options, "window_from_anchor", FLAG, was_trained_so)
        block_size = read(options, "block_size", integer_from(2 - from_anchor))
        taps = _read_taps(options, layers.num_layers)
        return cls(layers, taps, depth, block_size, mask, from_anchor, causal_layers, **own)

    def to_json(self) -> Json:
        nested: Json = {"mask_token_id": self.mask_token}
        nested |= {"target_layer_ids": [tap - 1 for tap in self.taps], **self.fixed_keys}
        nested |= {key: getattr(self, key) for key in self.extra_keys}
        if self.layers.sliding_layers:
            nested["window_from_anchor"] = self.window_from_anchor
        saved = layers_to_json(self.layers) | {
            "architectures": [self.architecture],
            "block_size": self.block_size,
            "num_target_layers": self.num_target_layers,
            "dflash_config": nested,
        }
        if self.causal_layers != self.layers.sliding_layers:
            if 0 < len(self.causal_layers) < self.layers.num_layers:
                raise ValueError(
                    "a saved head's causal_layers must be none, all or the sliding ones; "
                    f"got {self.causal_layers}"
                )
            saved["is_causal"] = nested["causal"] = bool(self.causal_layers)
        if self.from_anchor != type(self).from_anchor:
            saved["sample_from_anchor"] = self.from_anchor
        return saved | ({"draft_vocab_size": size} if (size := self.draft_vocab_size) else {})


def default_taps(num_target_layers: int, num_layers: int) -> tuple[int, ...]:
    if num_layers == 1:
        return (num_target_layers // 2 + 1,)
    stride = (num_target_layers - 4) / (num_layers - 1)
    return tuple(round(1 + i * stride) + 1 for i in range(num_layers))


def _read_taps(options: Json, num_layers: int) -> tuple[int, ...]:
    """`speculators` names the layers that states enter, and the others those that they leave."""
    leaving = read(options, "target_layer_ids", list_of(integer_from(-2)), None) or ()
    entering = read(options, "aux_hidden_state_layer_ids", list_of(COUNT), None)
    taps = [i + 1 for i in leaving] or entering
    return tuple(taps or default_taps(read(options, "num_target_layers", SIZE), num_layers))


def _read_attention(saved: Json, options: Json) -> tuple[LlamaConfig, tuple[int, ...]]:
    """The layers, and which are causal: unless the config says otherwise, the sliding ones."""
    window = read(options, "swa_window_size", SIZE, None)
    layers = read_layers(
        saved | {"is_causal": None} | ({"sliding_window": window} if window else {})
    )
    every, causal = tuple(range(layers.num_layers)), layers.sliding_layers
    if "transformer_layer_config" in saved:  # as in `speculators`, whose layers are always Qwen3's
        is_open = saved.get("speculators_model_type") == "dflash2"
        causal = () if read(saved, "sliding_window_non_causal", FLAG, is_open) else causal
        changes: Any = {"qk_norm": True, "qkv_bias": layers.output_bias}
        return dataclasses.replace(layers, **changes), causal
    if read(options, "use_swa", FLAG, False) and not layers.sliding_layers:
        window = window or read(saved, "sliding_window", SIZE)
        layers = dataclasses.replace(layers, window=window, sliding_layers=every)
    stated, fallback = (read(options, key, FLAG, None) for key in ("is_causal", "causal"))
    stated = fallback if stated is None else stated
    return layers, causal if stated is None else every * stated
