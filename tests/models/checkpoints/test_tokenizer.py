# ruff: noqa: RUF001
# DeepSeek's special tokens have full-width bars.
import logging
import re
import string
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxspec import models
from tests.checkpoints import LETTERS, add_tokenizer, copy_of, edit_json
from tests.support import ROOT

TEMPLATE = """{{ bos_token }}{% for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ message.role }}:{{ message.content }} {% endfor %}
{% if add_generation_prompt %}{{ name | default('bot') }}:{% endif %}"""


def load(folder, **config):
    return models.load_tokenizer(add_tokenizer(folder, **config))


def test_plain_text_round_trips_untruncated(tmp_path):
    tokenizer = load(tmp_path)
    assert tokenizer.encode("ab") == [0, 1, 2]
    assert tokenizer.decode(tokenizer.encode("a longer café")) == "a longer café"


@pytest.mark.parametrize("form", ["string", "list", "file"])
def test_chat_templates_in_each_stored_form(tmp_path, form):
    if form == "file":
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    stored = {"string": TEMPLATE, "list": [{"name": "default", "template": TEMPLATE}], "file": "x"}
    tokenizer = load(
        tmp_path, chat_template=stored[form], bos_token={"__type": "AddedToken", "content": "<s>"}
    )
    text = tokenizer.decode(tokenizer.chat("hi", name="ann"), skip_special_tokens=False)
    assert text == "<s>user:hi ann:"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (TEMPLATE, "no tools here"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_serve_says_why(tmp_path, template, message):
    with pytest.raises(models.CheckpointError, match=message):
        load(tmp_path, chat_template=template).chat([{"role": "tool", "content": ""}])


def test_a_generation_block_and_a_reply_to_continue(tmp_path):
    template = (
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}:{% endfor %}"
    )
    tokenizer, reply = load(tmp_path, chat_template=template), {"role": "assistant", "content": "b"}
    assert tokenizer.decode(tokenizer.chat([reply])) == "b:"
    assert tokenizer.decode(tokenizer.chat([reply], continue_final_message=True)) == "b"


def test_tokens_declared_outside_tokenizer_json_stay_whole(tmp_path):
    new = len(LETTERS) + 1
    tokenizer = load(tmp_path, added_tokens_decoder={new: {"content": "<end>", "special": True}})
    assert tokenizer.encode("a<end>") == [0, 1, new]
    assert tokenizer.decode([1, new]) == "a"


def test_a_llama_2_that_is_not_legacy_adds_no_space_after_a_special_token(tmp_path):
    vocab = {"<unk>": 0, "<s>": 1, "</s>": 2, "▁": 3, "a": 4, "▁a": 5}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")]))
    stored.normalizer = tokenizers.normalizers.Prepend("▁")
    stored.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False}
    edit_json(tmp_path / "tokenizer_config.json", chat_template="a<s>a", **config)
    assert models.load_tokenizer(tmp_path).chat("") == [5, 1, 4]


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    folder = copy_of("llama2", tmp_path / "model")
    with pytest.raises(models.CheckpointError, match=r"has no tokenizer\.json"):
        models.load_tokenizer(folder)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(models.CheckpointError, match=r"the tokenizer in .*model does not load"):
        models.load_tokenizer(folder)
    assert logging.root.manager.disable == logging.NOTSET


def test_a_checkpoints_own_code_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    assert load(tmp_path, auto_map={"AutoTokenizer": [None, "own.Own"]}).encode("a") == [0, 1]


@pytest.mark.slow
def test_transformers_is_imported_late_and_quietly(tmp_path):
    script = f"""
import logging, sys
from jaxspec import models
assert "transformers" not in sys.modules
tokenizer = models.load_tokenizer({str(add_tokenizer(tmp_path, model_max_length=2))!r})
tokenizer.decode(tokenizer.encode("too long"))
logging.getLogger("transformers").warning("still heard")
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert (result.returncode, result.stderr.count("\n")) == (0, 1)
    assert "still heard" in result.stderr


# A space, whole and broken characters, and a true U+FFFD. Id 0 is special, and the last unknown.
BYTES = b" \n\xc3\xa9\xe6\x9d\xb1\xef\xbf\xbd"
NUM_IDS = len(BYTES) + 5


@pytest.fixture(scope="module", params=["byte fallback", "byte level"])
def streaming(request, tmp_path_factory):
    decoders = tokenizers.decoders
    if request.param == "byte fallback":  # as Llama 2's
        pieces = [*(f"<0x{byte:02X}>" for byte in BYTES), "▁ok", "▁", "k"]
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:  # as GPT-2's, where a token can end one character and begin the next
        split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        [(letters, _)] = split.pre_tokenize_str(BYTES.decode())
        pieces, decoder = [*letters, "Ġok", letters[3:5], "k" + letters[2]], decoders.ByteLevel()
    vocab = {piece: i for i, piece in enumerate(["<s>", *pieces])}
    stored = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    stored.add_special_tokens(["<s>"])
    stored.decoder, folder = decoder, tmp_path_factory.mktemp("tokenizer")
    stored.save(str(folder / "tokenizer.json"))
    return models.load_tokenizer(folder)


def test_the_tokens_bytes_spell_the_text(streaming):
    tokens = [3, 4, 0, 11, 2, 5, 6, 7]
    spelt = b"".join(streaming.token_bytes[token] for token in tokens)
    assert spelt.decode() == streaming.decode(tokens) == "é ok\n東"


@settings(max_examples=300)
@given(runs=st.lists(st.lists(st.integers(0, NUM_IDS - 1), max_size=4), max_size=8))
@example(runs=[[11], [2], [3], [11]])  # a newline, then half a character
@example(runs=[[3], [0, 14], [4], [0], [11]])  # skipped ids inside a character
def test_a_stream_adds_up_to_the_decoded_text(streaming, runs):
    decoder = streaming.decoder()
    pieces = [*map(decoder, runs), decoder.flush()]
    assert "".join(pieces) == streaming.decode([token for run in runs for token in run])


def test_a_stream_holds_back_only_what_may_change(streaming):
    decoder = streaming.decoder()
    assert [decoder(run).strip() for run in ([11], [3], [4, 11], [5])] == ["ok", "", "é ok", ""]
    assert (decoder.flush(), decoder.flush()) == ("\ufffd", "")


def test_added_tokens_still_share_ids_and_moved_ones_do_not(tmp_path):
    tokenizer = load(tmp_path)
    tokenizer.check_shares_ids(load(tmp_path, letters=LETTERS + "!"))
    with pytest.raises(models.CheckpointError, match=r"differ on 2 tokens, first on 'a' \(id 1\)"):
        tokenizer.check_shares_ids(load(tmp_path, letters="ba" + LETTERS[2:]))


START, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, REPLY = "<｜User｜>", "<｜Assistant｜>"
QUESTION = {"role": "user", "content": "q"}
ANSWER = {"role": "assistant", "content": "a", "reasoning_content": "r"}
TALK = [{"role": "system", "content": "s"}, QUESTION, ANSWER, QUESTION]
CALLS = {
    "role": "assistant",
    "content": None,
    "reasoning": "r",
    "tool_calls": [
        {"id": "1", "function": {"name": "f", "arguments": '{"x": "é", "items": ["é", null]}'}},
        {"id": "2", "function": {"name": "g", "arguments": {}}},
    ],
}
RESULTS = [{"role": "tool", "tool_call_id": i, "content": f"r{i}"} for i in "21"]
INVOKES = """
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="x" string="true">é</｜DSML｜parameter>
<｜DSML｜parameter name="items" string="false">["é", null]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="g">

</｜DSML｜invoke>
"""


def load_as(model_type, folder, **config):
    edit_json(folder / "config.json", model_type=model_type)
    return load(folder, letters=string.printable + "é｜▁", **config)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    versions = "v32", "v4", "ref"
    return {v: load_as(f"deepseek_{v}", tmp_path_factory.mktemp(v)) for v in versions}


def prompt(tokenizer, messages, **options):
    return tokenizer.decode(tokenizer.chat(messages, **options), skip_special_tokens=False)


@pytest.mark.parametrize("version", ["v32", "v4", "ref"])
def test_deepseek_chats_and_thinks(deepseek, version):
    tokenizer, history = deepseek[version], f"{START}s{USER}q{REPLY}</think>a{END}{USER}q"
    assert tokenizer.chat_template is not None
    assert prompt(tokenizer, TALK) == f"{history}{REPLY}</think>"
    assert prompt(tokenizer, TALK, add_generation_prompt=False) == history
    for option in ({"thinking_mode": "thinking"}, {"enable_thinking": True}, {"thinking": True}):
        assert prompt(tokenizer, TALK, **option) == f"{history}{REPLY}<think>"
    reply = f"{START}s{USER}q{REPLY}<think>r</think>a"
    assert prompt(tokenizer, TALK[:3], thinking=True, continue_final_message=True) == reply
    assert prompt(tokenizer, TALK[:3], thinking=True, add_generation_prompt=False) == reply + END


def test_deepseek_v4_can_keep_earlier_reasoning(deepseek):
    text = prompt(deepseek["v4"], TALK, thinking=True, drop_thinking=False)
    assert text == f"{START}s{USER}q{REPLY}<think>r</think>a{END}{USER}q{REPLY}<think>"


def test_only_deepseek_v4_joins_a_users_messages(deepseek):
    assert prompt(deepseek["ref"], [QUESTION] * 2) == f"{START}{USER}q\n\nq{REPLY}</think>"
    assert prompt(deepseek["v32"], [QUESTION] * 2) == START + f"{USER}q{REPLY}</think>" * 2


def test_deepseek_v4_gives_tool_results_as_a_users_turn_in_the_order_of_the_calls(deepseek):
    assert prompt(deepseek["v4"], [QUESTION, CALLS, *RESULTS], thinking=True) == (
        f"{START}{USER}q{REPLY}</think>\n\n<｜DSML｜tool_calls>{INVOKES}</｜DSML｜tool_calls>{END}"
        f"{USER}<tool_result>r1</tool_result>\n\n<tool_result>r2</tool_result>{REPLY}<think>"
    )


def test_deepseek_v32_keeps_its_reasoning_across_tool_results(deepseek):
    assert prompt(deepseek["v32"], [QUESTION, CALLS, *RESULTS], thinking=True) == (
        f"{START}{USER}q{REPLY}<think>r</think>\n\n"
        f"<｜DSML｜function_calls>{INVOKES}</｜DSML｜function_calls>{END}\n\n"
        "<function_results>\n<result>r2</result>\n<result>r1</result>\n</function_results>"
        "\n\n<think>"
    )


def calling(**function):
    return [QUESTION, CALLS | {"tool_calls": [{"function": {"name": "f", **function}}]}]


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (TALK, {"tools": [{"function": {}}]}, "`tools` is not supported"),
        (TALK, {"reasoning_effort": "max"}, "`reasoning_effort` is not supported"),
        (TALK, {"add_default_bos_token": False}, "`add_default_bos_token=False` is not"),
        (TALK, {"thinking_mode": "on"}, 'must be "chat" or "thinking"; got "on"'),
        (TALK, {"enable_thinking": "no"}, "`enable_thinking` must be True or False"),
        (TALK, {"thinking_mode": "chat", "thinking": True}, "disagree"),
        (TALK, {"drop_thinking": False}, "`drop_thinking=False` is for V4"),
        (TALK[:1], {}, "`add_generation_prompt` after a system message"),
        ([QUESTION | {"role": "developer"}], {}, "the role `developer`"),
        ([QUESTION | {"task": "title"}], {}, "the key `task`"),
        ([QUESTION | {"content": [{"type": "image"}]}], {}, "`content` that is not a string"),
        ([QUESTION, ANSWER | {"reasoning_content": ["r"]}], {}, "`reasoning_content` that is not"),
        ([ANSWER], {}, "follows no user or tool message"),
        ([QUESTION, *RESULTS], {}, "follows no `tool_calls`"),
        ([QUESTION, CALLS, RESULTS[0]], {}, "each of the 2 `tool_calls`; got 1"),
        ([QUESTION, CALLS], {"continue_final_message": True}, "cannot continue `tool_calls`"),
        (calling(arguments="{"), {}, "an object of `arguments`"),
        (calling(arguments={}, id="1"), {}, "an `id` inside"),
    ],
)
def test_deepseek_refuses_by_name(deepseek, messages, options, message):
    with pytest.raises(models.CheckpointError, match=re.escape(message)):
        deepseek["v32"].chat(messages, **options)


def test_the_advice_to_encode_deepseeks_own_text_adds_no_start_token(deepseek):
    tokenizer, text = deepseek["v4"], f"{START}{USER}q{REPLY}</think>"
    advice = r"encoding_dsv4\.py.*`encode\(text, add_special_tokens=False\)`"
    with pytest.raises(models.CheckpointError, match=advice):
        tokenizer.chat("q", reasoning_effort="max")
    assert tokenizer.encode(text, add_special_tokens=False) == tokenizer.chat("q")


def test_deepseeks_format_is_only_for_its_models_without_a_template(tmp_path):
    assert load_as("deepseek_v3", tmp_path).chat_template is None
    assert load_as("deepseek_v4", tmp_path, chat_template=TEMPLATE).chat_template == TEMPLATE
