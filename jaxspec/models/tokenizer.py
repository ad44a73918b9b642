"""A checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from jaxspec.models.checkpoint import CheckpointError, Source, fetch, read_json, require


class Tokenizer:
    """Turns text and conversations into token ids, and ids back into text."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        chat_template: str | None = None,
        special_tokens: Mapping[str, str] | None = None,
    ) -> None:
        # A saved tokenizer can carry a training run's settings, which would cut prompts short.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.chat_template = chat_template
        self.special_tokens = dict(special_tokens or {})

    def encode(self, text: str) -> list[int]:
        """Encodes plain text, with whatever start token the tokenizer adds."""
        return self._encode(text, add_special_tokens=True)

    def decode(self, tokens: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        return self.backend.decode([int(token) for token in tokens], skip_special_tokens)

    def decoder(self) -> Callable[[Sequence[int]], str]:
        """A function from each next run of tokens to its text. It holds back part characters."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda tokens: "".join(stream.step(self.backend, token) or "" for token in tokens)

    def chat(self, messages: str | Sequence[Mapping[str, Any]], **options: Any) -> list[int]:
        """Encodes a conversation, or one user's message, ready for the assistant's reply.

        Args:
            messages: A string, or dictionaries with a "role" and a "content".
            **options: For the template, such as Qwen3's `enable_thinking=False`.
        """
        if self.chat_template is None:
            raise CheckpointError("this tokenizer has no chat template; use `encode`")
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            template = _sandbox().from_string(self.chat_template)
            text = template.render(self.special_tokens | defaults | options, messages=messages)
        except jinja2.TemplateError as error:
            raise CheckpointError(f"the chat template failed: {error}") from error
        return self._encode(text, add_special_tokens=False)

    def check_shares_ids(self, other: "Tokenizer") -> None:
        """Raises unless one vocabulary is the other with, at most, tokens added."""
        smaller, larger = sorted((self.backend.get_vocab(), other.backend.get_vocab()), key=len)
        if different := [(i, token) for token, i in smaller.items() if larger.get(token) != i]:
            index, token = min(different)
            raise CheckpointError(
                f"the tokenizers differ on {len(different)} tokens, first on {token!r} "
                f"(id {index}); a drafter must share the target's token ids"
            )

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        except TypeError:
            raise ValueError(f"the text is not valid Unicode: {text!r:.80}") from None


def load_tokenizer(source: Source) -> Tokenizer:
    """Loads `tokenizer.json` and the chat template from a folder or a Hugging Face Hub id."""
    folder = fetch(source, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    path = require(folder / "tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} is not a tokenizer: {error}") from error
    config = read_json(folder / "tokenizer_config.json")
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if (file := folder / "chat_template.jinja").is_file():
        template = file.read_text(encoding="utf-8")
    special_tokens = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return Tokenizer(backend, template, special_tokens)


@functools.cache
def _sandbox() -> jinja2.Environment:
    """The dialect that chat templates are written in. They are strangers' code."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
