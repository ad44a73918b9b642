import json
import re

import pytest

from jaxspec.utils.prompt_files import read_records

WHY, HOW = [("user", "Why, café?")], [("user", "How?")]
CHAT = [("system", "S"), ("user", "U"), ("assistant", "A"), ("user", "V")]
OPENAI = [{"role": role, "content": text} for role, text in CHAT]
SHAREGPT = [{"from": x, "value": y} for x, y in zip(("human", "gpt", "human"), "UAV", strict=True)]


def pairs(messages):
    return [(message["role"], message["content"]) for message in messages]


@pytest.fixture
def read(tmp_path):
    def run(name, contents, **options):
        path = tmp_path / name
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_records(path, **options)

    return run


@pytest.mark.parametrize(
    ("name", "contents", "lines"),
    [
        ("a.txt", "Why, café?\n\n How? \n", [1, 3]),
        ("a.jsonl", '{"prompt": "Why, café?"}\n\n{"question": "How?", "id": 2}', [1, 3]),
        ("a.jsonl", '"Why, caf\\u00e9?"\n\ufeff"How?"', [1, 2]),
        ("a.json", '[\n {\n "prompt": "Why, café?"\n },\n {"turns": ["How?"]}\n]\n', [2, 5]),
        ("a.json", '["Why, café?", "How?"]', [1, 1]),
        ("a", '{\n"prompt": "Why, café?"\n}\n{\n"prompt": "How?"\n}', [1, 4]),
        ("a.txt", '[\n{"prompt": "Why, café?"},\n{"prompt": "How?"}]', [2, 3]),
        ("a.csv", 'id,prompt\n"1\n2","Why, café?"\n,\n3, How? \n', [2, 5]),
        ("a.CSV", '"id";"Question"\n1;Why, café?\n"id";"Question"\n2;How?;\n', [2, 4]),
        ("a.tsv", "prompt\tid\nWhy, café?\t1\nHow?\t2", [2, 3]),
        ("a.csv", 'prompt\nWhy, café?\n"How?"', [2, 3]),
    ],
)
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_every_format_gives_the_same_prompts(read, name, contents, lines, start, newline):
    records = read(name, start + contents.replace("\n", newline))
    assert [pairs(record.messages) for record in records] == [WHY, HOW]
    assert [record.line for record in records] == lines


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_only_newlines_part_text(read, newline):
    prompts = ["[INST] first", "a\u2028b\u2029c", "d\x0ce\x85f", '{"a": 1} in YAML?']
    records = read("a.txt", newline.join(prompts))
    assert [record.messages[0]["content"] for record in records] == prompts


@pytest.mark.parametrize(
    ("entry", "expected", "prompt_size"),
    [
        ({"messages": OPENAI}, CHAT, 4),
        (OPENAI, CHAT, 4),
        ({"prompt": OPENAI[:3]}, CHAT[:3], 2),
        ({"prompt": "U", "messages": OPENAI, "turns": None}, CHAT, 4),
        ({"system": "S", "conversations": SHAREGPT}, CHAT, 4),
        ({"system_prompt": "S", "question": "U", "answer": "A"}, CHAT[:3], 2),
        ({"question": "U", "answer": 3}, CHAT[1:2], 1),
        ({"turns": ["U", "V"], "reference": ["A"]}, CHAT[1::2], 1),
        ([{"role": "user", "content": [{"type": "text", "text": "U"}]}], CHAT[1:2], 1),
    ],
)
def test_a_conversation_is_whole_and_its_prompt_ends_with_the_user(
    read, entry, expected, prompt_size
):
    (record,) = read("a.jsonl", json.dumps(entry))
    assert (pairs(record.messages), pairs(record.prompt)) == (expected, expected[:prompt_size])


def test_a_cell_may_hold_a_conversation_or_a_book(read):
    cell, book = json.dumps(OPENAI).replace('"', '""'), "a" * 200_000
    first, second = read("a.csv", f'Category,messages,prompt\nchat,"{cell}",\n,,{book}')
    assert (pairs(first.messages), first.category) == (CHAT, "chat")
    assert (pairs(second.messages), second.category) == ([("user", book)], None)


def test_options_settle_what_is_ambiguous(read):
    def texts(name, contents, **options):
        return [record.prompt[0]["content"] for record in read(name, contents, **options)]

    assert texts("a.jsonl", '{"prompt": "a", "text": "b"}', field="text") == ["b"]
    assert texts("a.txt", "prompt,Text\na,b", field="text") == ["b"]
    assert texts("a.txt", "prompt,id\na,b", format="csv") == ["a"]
    assert texts("a.txt", "prompt,id\na,b", format="text") == ["prompt,id", "a,b"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", " \n", "must have at least one prompt"),
        ("a.csv", "", "must have at least one prompt"),
        ("a.json", "[]", "must have at least one prompt"),
        ("a.txt", b"a\n\xe9", "must be UTF-8 text; in line 2"),
        ("a.txt", "ab".encode("utf-16-le"), "must be UTF-8 text"),
        ("a.txt", "id,prompt\n1,a", "line 1: 'id,prompt' may be a prompt or CSV; pass --format"),
        ("a.txt", '# mine\n{"id": 1, "prompt": "a"}', "line 2: .* may be a prompt or JSON"),
        ("a.txt", "{'prompt': 'a'}", "line 1: .* may be a prompt or JSON"),
        ("a.jsonl", '"a"\n{"prompt": "b\n"c"', "line 2: not valid JSON"),
        ("a.json", '[\n"a",\n"b"', "not valid JSON: .* line 3"),
        ("a.json", '["a",\n{"text": "b"}]', r"line 2: .*--field names; got the fields \['text'\]"),
        ("a.json", '{"prompt": "a", "question": "b"}', '"prompt" and "question" differ'),
        ("a.json", '{"prompt": ["a", "b"]}', "several prompts or one conversation"),
        ("a.json", '{"prompt": 3}', '"prompt" must be a string'),
        ("a.json", '{"messages": "a"}', '"messages" must be a list'),
        ("a.json", json.dumps(OPENAI[:1]), "no message from the user"),
        ("a.json", '[{"role": "tool", "content": "a"}]', "a role must be one of .*'tool'"),
        ("a.json", '[{"role": "user", "content": [{"type": "image"}]}]', '"content" of text'),
        ("a.json", json.dumps([*OPENAI, OPENAI[2] | {"tool_calls": [{}]}]), "tool calls"),
        ("a.csv", "Why?\nHow?", "line 1: expected a header with"),
        ("a.csv", "prompt,id\na,1\nb, c,2", "line 3: the header has 2 cells, and this row 3"),
        ("a.csv", "id,prompt\n1,a\nb", "line 3: the header has 2 cells, and this row 1"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2: not valid CSV"),
        ("a.csv", "id,prompt\n1,", 'line 2: "prompt" is empty'),
        ("a.csv", "prompt,Prompt\na,b", 'several columns are named "prompt"'),
        ("a.csv", "turns\n['a']", 'line 2: "turns" is not valid JSON'),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(read, name, contents, message):
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        read(name, contents)
