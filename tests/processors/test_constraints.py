import itertools
import json
import re
import types

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxspec import Finish, ModelDrafter, Sampling, generate, models, processors
from jaxspec.processors import automata, schemas
from tests.support import assert_distributed, expected_probs
from tests.toy import Trigram

pytest.importorskip("outlines_core")
jsonschema = pytest.importorskip("jsonschema")

KEY, PIECES, STOP = jax.random.key(0), ["a", "b", "ab", "ba", ""], 4


def tokenizer_of(pieces):
    backend = types.SimpleNamespace(eos_token_id=len(pieces) - 1)
    return types.SimpleNamespace(token_bytes=[x.encode() for x in pieces], backend=backend)


patterns = st.recursive(
    st.sampled_from(["a", "b", "é", "ab", "[aé]", ""]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}{}", "{}|{}", "({})*{}", "({})+?{}", "({}){{2}}{}"]),
        inner,
        inner,
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(patterns)
@example("a|ab")
@example("^a$|^b$")
def test_an_automaton_accepts_what_python_matches(pattern):
    pieces = [b"a", b"b", b"ab", b"\xc3", b"\xa9", b"\xa9a"]
    (moves, accepts), symbols = automata.over_tokens(automata.over_bytes(pattern), pieces)
    for tokens in itertools.chain(*(itertools.product(range(6), repeat=n) for n in range(4))):
        state = automata.START
        for token in tokens:
            state = moves[state, symbols[token]]
        text = b"".join(pieces[token] for token in tokens).decode(errors="replace")
        assert accepts[state] == bool(re.fullmatch(pattern, text)), text


def test_texts_match_and_have_the_masked_targets_distribution():
    # No token spells "c", so the last choice is a dead end, and "bb" must be banned.
    words, target = {"a", "ab", "aba", "baab"}, Trigram.random(0, 5)
    processor = processors.regex("a|ab|aba|baab|bbc", tokenizer_of(PIECES))

    def outcomes(tokens):
        text = "".join(PIECES[token] for token in tokens)
        allowed = [any(word.startswith(text + x) for word in words) for x in PIECES[:-1]]
        logits = target.table[*[0, 0, *tokens][-2:]]
        probs = expected_probs(np.where([*allowed, text in words], logits, -np.inf))
        for token in np.flatnonzero(probs).tolist():
            rest = [((*tokens, STOP), 1)] if token == STOP else outcomes((*tokens, token))
            yield from ((whole, probs[token] * chance) for whole, chance in rest)

    texts, chances = zip(*outcomes(()), strict=True)
    drafter, options = ModelDrafter(Trigram.random(1, 5), 3), {"stop_tokens": [STOP], "n": 2000}
    results = generate(KEY, target, drafter, [0], processor=processor, **options)
    assert_distributed([texts.index(tuple(result.tokens)) for result in results], chances)


@pytest.mark.slow
def test_each_prompt_has_its_own_pattern_of_any_size():
    target, each = Trigram.random(0, 6), ["b{2}", "a{300}"]
    constraints = [processors.regex(pattern, tokenizer_of(PIECES)) for pattern in each]
    options = {"processor": constraints, "max_new_tokens": [4, 301], "stop_tokens": [[], [5]]}
    short, long = generate(KEY, target, ModelDrafter(target), [[0], [0]], **options)
    # With no stop token, the tokenizer's fills the budget.
    assert short.tokens == [1, 1, STOP, STOP]
    assert (long.tokens, long.num_steps, long.finish) == ([0] * 300 + [5], 61, Finish.STOP_TOKEN)


leaves = st.sampled_from(
    [
        {"type": "integer", "description": "an annotation"},
        {"type": ["number", "null", "boolean"]},
        {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        {"type": "string", "pattern": r"^\d|[$^]x$"},
        {"type": "string", "format": "date"},
        {"type": "string", "enum": ['a"\n', "d\\d", 1, "é|"]},
        {"enum": [1, 10, 1.5, None, [True], {"k-1": '"'}]},
        {"const": None},
        {"type": "object", "additionalProperties": False},
        {"$ref": "#/$defs/flag"},
    ]
)


def containers(inner):
    properties = st.dictionaries(st.sampled_from(["a", 'b"', "c.\\", "é\n"]), inner, max_size=3)
    return st.one_of(
        st.builds(
            lambda x, n: {"type": "array", "items": x, "minItems": n, "maxItems": 2},
            inner,
            st.integers(0, 2),
        ),
        st.builds(
            lambda x, n: {"properties": x, "required": list(x)[n:]},
            properties.filter(len),
            st.integers(0, 3),
        ),
        st.builds(lambda x: {"type": "object", "additionalProperties": x}, inner),
        st.builds(lambda *options: {"anyOf": list(options)}, inner, inner),
    )


@settings(max_examples=60)
@given(st.recursive(leaves, containers, max_leaves=4))
@example({"properties": {"any": {}, "list": {"type": "array"}}, "required": ["any"]})
def test_whatever_a_schemas_automaton_accepts_is_valid_json(schema):
    schema = schema | {"$defs": {"flag": {"type": "boolean"}}}
    (moves, accepts), random = (
        automata.over_bytes(schemas.to_pattern(schema)),
        np.random.default_rng(0),
    )
    validator = jsonschema.Draft202012Validator(schema)
    for _ in range(20):
        state, text = automata.START, b""
        while not (accepts[state] and (not moves[state].any() or random.random() < 0.3)):
            after = random.choice(np.unique(moves[state][moves[state] != automata.DEAD]))
            state, text = (
                after,
                text + bytes([random.choice(np.flatnonzero(moves[state] == after))]),
            )
        validator.validate(json.loads(text.decode()))


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ("(?=a)b", "needs look-around"),
        ("(a", "is malformed"),
        ("c", "can spell no text"),
        ({"type": "integer", "minimum": 3}, "'minimum' is not supported"),
        ({"oneOf": [{"type": "null"}]}, "'oneOf' is not supported"),
        ({"type": "string", "pattern": "a", "maxLength": 2}, "'maxLength' is not supported beside"),
        ({"type": "string", "pattern": ".*"}, "can match a quote"),
        ({"type": "string", "format": "email"}, "format must be one of"),
        ({"type": "object", "required": ["z"]}, "requires 'z'"),
        ({"type": "array", "items": {"$ref": "#"}}, "is recursive"),
        ({"$ref": "other.json#/a"}, "names no part"),
        ({"const": [{'k"': 0}]}, "a name must be words"),
        ({"type": "text"}, "type must be among"),
    ],
)
def test_what_cannot_be_enforced_is_refused(constraint, message):
    build = processors.regex if isinstance(constraint, str) else processors.json_schema
    with pytest.raises(ValueError, match=message):
        build(constraint, tokenizer_of(PIECES))


@pytest.mark.hub
def test_smollm2_writes_valid_json():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    target, tokenizer = models.load(name), models.load_tokenizer(name)
    properties = {"city": {"type": "string", "maxLength": 12}, "capital": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    options = {"processor": processors.json_schema(schema, tokenizer), "sampling": Sampling(1.5)}
    drafter = ModelDrafter(target.first_layers(1), 2)
    for result in generate(KEY, target, drafter, tokenizer.chat("Name a city."), n=4, **options):
        jsonschema.validate(json.loads(tokenizer.decode(result.tokens)), schema)
