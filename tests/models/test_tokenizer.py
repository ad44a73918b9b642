import pytest

from jaxspec import models
from tests.checkpoints import LETTERS, add_tokenizer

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
    tokenizer = load(tmp_path, chat_template=stored[form], bos_token={"content": "<s>"})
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


def test_added_tokens_still_share_ids_and_moved_ones_do_not(tmp_path):
    tokenizer = load(tmp_path)
    tokenizer.check_shares_ids(load(tmp_path, letters=LETTERS + "!"))
    with pytest.raises(models.CheckpointError, match=r"differ on 2 tokens, first on 'a' \(id 1\)"):
        tokenizer.check_shares_ids(load(tmp_path, letters="ba" + LETTERS[2:]))
