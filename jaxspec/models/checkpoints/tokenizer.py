"""A checkpoint's tokenizer and chat template, by transformers' `AutoTokenizer`."""

import contextlib
import functools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxspec.models.checkpoints.checkpoint import Checkpoint, CheckpointError, Source, require
from jaxspec.models.checkpoints.config_keys import OBJECT, list_of, read, section

_FILES = "config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "*.jinja"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# By `model_type`. These ship a Python script in place of a chat template.
_DEEPSEEK_V4 = "deepseek_v4", "deepseek_ref"  # the second is in SGLang's repacks
_DEEPSEEK = *_DEEPSEEK_V4, "deepseek_v32"


class Tokenizer:
    """Turns text and conversations into token ids, and ids back into text.

    Attributes:
        backend: transformers' tokenizer.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    @property
    def chat_template(self) -> str | None:
        stored = self.backend.chat_template
        return stored.get("default") if isinstance(stored, dict) else stored

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes plain text, with whatever start token the tokenizer adds.

        Pass `add_special_tokens=False` for a formatted prompt, which has its start token already.
        """
        if not isinstance(text, str):
            raise ValueError(f"text must be a string; got {text!r:.80}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError(f"the text is not valid Unicode: {text!r:.80}") from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        # The clean-up is for WordPiece. Elsewhere it would delete spaces that the model wrote.
        return self.backend.decode(
            [int(token) for token in tokens],
            skip_special_tokens=skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text's UTF-8; nothing for a special token."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        steps = str(self.backend.backend_tokenizer.decoder)
        if not re.search("ByteLevel|ByteFallback|Metaspace", steps):
            raise CheckpointError(f"only BPE's and SentencePiece's tokens are bytes; got {steps}")
        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

        def spell(piece: str) -> bytes:
            if "ByteLevel" in steps:
                is_mapped = byte_of.keys() >= set(piece)  # an added token may not be
                return bytes(byte_of[letter] for letter in piece) if is_mapped else piece.encode()
            if "ByteFallback" in steps and _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(piece[3:5])
            return piece.replace("\u2581", " ").encode()

        special = {id_ for id_, token in self.backend.added_tokens_decoder.items() if token.special}
        pieces = {
            id_: piece for piece, id_ in self.backend.get_vocab().items() if id_ not in special
        }
        return [spell(pieces.get(id_, "")) for id_ in range(max(pieces) + 1)]

    def decoder(self) -> "StreamDecoder":
        """A function from each next run of tokens to its text. Its `flush()` gives the rest."""
        return StreamDecoder(self)

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """Encodes a conversation, or one user's message, ready for the assistant's reply.

        Args:
            messages: A string, or dictionaries with a "role" and a "content".
            **options: For `apply_chat_template` or for the template, such as `tools` or Qwen3's
                `enable_thinking=False`.
        """
        if self.chat_template is None and "chat_template" not in options:
            raise CheckpointError("this tokenizer has no chat template; use `encode`")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        try:
            text = self._render(list(messages), **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise CheckpointError(f"the chat template failed: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def check_shares_ids(self, other: "Tokenizer") -> None:
        """Raises unless one vocabulary is the other with, at most, tokens added."""
        smaller, larger = sorted((self.backend.get_vocab(), other.backend.get_vocab()), key=len)
        if different := [(i, token) for token, i in smaller.items() if larger.get(token) != i]:
            index, token = min(different)
            raise CheckpointError(
                f"the tokenizers differ on {len(different)} tokens, first on {token!r} "
                f"(id {index}); a drafter must share the target's token ids"
            )

    def _render(self, messages: list[Any], **options: Any) -> str:
        return self.backend.apply_chat_template(messages, tokenize=False, **options)


class _DeepseekTokenizer(Tokenizer):
    """Gives DeepSeek-V3.2 or V4 its conversation format, from the template beside this file."""

    def __init__(self, backend: Any, *, v4: bool) -> None:
        super().__init__(backend)
        template = Path(__file__).with_name("deepseek_chat.jinja").read_text(encoding="utf-8")
        backend.chat_template = f"{{% set v4 = {v4} %}}\n{template}"

    def _render(self, messages: list[Any], **options: Any) -> str:
        if options.get("chat_template") is None:
            # transformers cuts the prompt after the content, and the calls come later.
            match messages:
                case [*_, {"tool_calls": [_, *_]}] if options.get("continue_final_message"):
                    raise ValueError("`continue_final_message` cannot continue `tool_calls`")
            messages = [_parse_arguments(message) for message in messages]
        return super()._render(messages, **options)


def _parse_arguments(message: Any) -> Any:
    """DeepSeek and OpenAI give a tool call's arguments as JSON text, which Jinja cannot parse."""

    def parse(call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(text)} as function}:
                with contextlib.suppress(ValueError):  # the template refuses what is left as text
                    return {**call, "function": {**function, "arguments": json.loads(text)}}
        return call

    match message:
        case {"tool_calls": [*calls]}:
            return {**message, "tool_calls": [parse(call) for call in calls]}
    return message


class StreamDecoder:
    """Decodes a text as it grows. The pieces and a last `flush()` add up to `decode`'s text.

    It holds back what a later token could change: an incomplete UTF-8 character, or a run of
    byte-fallback tokens, all of which one stray byte turns into U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._decode, self._piece = tokenizer.decode, tokenizer.backend.convert_ids_to_tokens
        added = tokenizer.backend.added_tokens_decoder
        self._special = {token for token, piece in added.items() if piece.special}
        self._window: list[int] = []  # a token of context, then those that are held back
        self._num_sent = 0  # characters of the window's text

    def __call__(self, tokens: Sequence[int]) -> str:
        return "".join(self._step(int(token)) for token in tokens)

    def flush(self) -> str:
        """Ends the text, and gives what was held back."""
        rest = self._decode(self._window)[self._num_sent :]
        self._window, self._num_sent = [], 0
        return rest

    def _step(self, token: int) -> str:
        # `decode` skips special tokens, and ids in the padding of a model's vocabulary.
        if token in self._special or (piece := self._piece(token)) is None:
            return ""
        self._window.append(token)
        if _BYTE_TOKEN.fullmatch(piece):
            return ""
        text = self._decode(self._window)
        settled = text.rstrip("\ufffd")
        new = settled[self._num_sent :]
        self._num_sent += len(new)
        if settled == text:
            # One token stays, because a text's first token loses its leading space.
            self._window, self._num_sent = [token], len(self._decode([token]))
        return new


def load_tokenizer(source: Source | Checkpoint, *, revision: str | None = None) -> Tokenizer:
    """Loads a tokenizer from a folder or a Hugging Face Hub id. It runs no remote code."""
    checkpoint = Checkpoint.of(source, revision)
    # Given no vocabulary, transformers would build an empty tokenizer.
    folder = require(checkpoint.fetch(*_FILES) / "tokenizer.json").parent
    config = Checkpoint(folder).config if (folder / "config.json").is_file() else {}
    model_type = config.get("model_type")
    with _no_logged_warnings():
        from transformers import AutoTokenizer, TokenizersBackend  # slow to import

        # V3.2 names Llama's class, which in early releases of transformers 5 drops its spaces.
        loader = TokenizersBackend if model_type in _DEEPSEEK else AutoTokenizer
        try:
            backend = loader.from_pretrained(
                # transformers corrects some repositories' tokenizers by their id.
                folder if checkpoint.is_local else checkpoint.source,
                revision=checkpoint.revision,
                local_files_only=True,
                trust_remote_code=False,
            )
        except Exception as error:  # tokenizers raises nothing narrower
            reason = " ".join(str(error).split())
            raise CheckpointError(f"the tokenizer in {folder} does not load: {reason}") from error
    if backend.chat_template is None and model_type in _DEEPSEEK:
        return _DeepseekTokenizer(backend, v4=model_type in _DEEPSEEK_V4)
    return Tokenizer(backend)


def end_token(checkpoint: Checkpoint) -> int | None:
    """The id of the tokenizer's `eos_token`, read without the slow import of transformers."""
    settings = checkpoint.read_json("tokenizer_config.json")
    if not (added := section(settings, "added_tokens_decoder")):
        settings |= checkpoint.read_json("special_tokens_map.json")  # as transformers does
    if (text := _content(settings.get("eos_token"))) is None:
        return None
    if text not in map(_content, added.values()):  # transformers 5 saves no ids in the small file
        tokens = read(checkpoint.read_json("tokenizer.json"), "added_tokens", list_of(OBJECT), [])
        added = {token["id"]: token for token in tokens}
    return next((int(id_) for id_, token in added.items() if _content(token) == text), None)


def _content(token: Any) -> str | None:
    return token.get("content") if isinstance(token, dict) else token


@contextlib.contextmanager
def _no_logged_warnings() -> Iterator[None]:
    """transformers warns as it is imported that PyTorch is missing, then about model options."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
