import itertools
import json
import random
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from jaxspec import Finish, ModelDrafter, Sampling, generate, models, processors
from jaxspec.processors import Context, automata, schemas
from tests.processors.pushdown import read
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
    (moves, accepts, *_), spellings = automata.over_tokens(automata.over_bytes(pattern), pieces)
    symbols = spellings.symbols[spellings.classes, 0]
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


JSON_PIECES = [*'[]{}",:1e a', "]]]", '":{"', '"}],', '[{"', '":[[', "1]}", '"]', '","', "[]", ""]
NESTED = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "object"}]}, "maxItems": 2}


def follow(processor, tokens):
    """Which tokens are allowed before each of these, and after the last."""
    context = Context(jnp.zeros(1, int), 1, 1)

    def step(state, token):
        row = processor(jnp.zeros(len(JSON_PIECES)), context._replace(state=state))
        return processor.advance(state, token), row == 0

    return jax.lax.scan(step, processor.init(context), jnp.array([*tokens, 0]))[1]


def test_tokens_push_and_pop_as_their_bytes_do():
    automaton, rng = schemas.over_bytes(NESTED), random.Random(0)
    tokens, expected, place, depths = [], [], (automata.START, ()), set()
    for _ in range(600):
        places = [read(automaton, piece.encode(), *place) for piece in JSON_PIECES[:-1]]
        expected.append([state != automata.DEAD for state, _ in places] + [False])
        unfinished = [token for token in np.flatnonzero(expected[-1]) if places[token][1]]
        # An outer array that is full could only end.
        roomy = [token for token in unfinished if len(places[token][1]) > 1]
        tokens.append(rng.choice(roomy or unfinished))
        place = places[tokens[-1]]
        depths.add(len(place[1]))
    assert max(depths) > 10
    processor = processors.json_schema(NESTED, tokenizer_of(JSON_PIECES))
    np.testing.assert_array_equal(follow(processor, tokens)[:-1], expected)


def test_the_stack_is_bounded_and_unwinds_whole():
    processor = processors.json_schema(json.dumps(NESTED), tokenizer_of(JSON_PIECES))
    opening, closing = JSON_PIECES.index("["), JSON_PIECES.index("]]]")
    allowed = np.asarray(follow(processor, [opening] * 128 + [closing] * 42 + [1, 1]))
    assert allowed[:129, opening].tolist() == [True] * 128 + [False]
    assert allowed[128:171, closing].tolist() == [True] * 42 + [False]
    assert np.flatnonzero(allowed[:, -1]).tolist() == [len(allowed) - 1]


@pytest.mark.slow
def test_schemas_and_patterns_share_a_batch_and_drafts_inherit_the_stack():
    tokenizer, target = tokenizer_of(JSON_PIECES), Trigram.random(0, len(JSON_PIECES))
    schema = {"enum": [[{"a": [[1]]}, "]"], {"e": {"a": ["1", "1"]}}]}
    each = [processors.json_schema(schema, tokenizer), processors.regex("1e1", tokenizer)]
    options = {"processor": each, "stop_tokens": [len(JSON_PIECES) - 1], "n": 4}
    results = generate(KEY, target, ModelDrafter(target), [[0], [0]], **options)
    texts = [
        "".join(JSON_PIECES[token] for token in result.tokens)
        for result in itertools.chain(*results)
    ]
    assert all(json.loads(text) in schema["enum"] for text in texts[:4])
    assert texts[4:] == ["1e1"] * 4


@pytest.mark.parametrize("order", [1, -1])
def test_a_match_that_cannot_go_on_ends_before_the_minimum_length(order):
    pair = processors.regex("a|ab", tokenizer_of(PIECES)), processors.min_length(8)
    processor, context = processors.chain(*pair[::order]), Context(jnp.zeros(4, int), 1, 1, (STOP,))

    def allowed(token, logits):
        state = processor.advance(processor.init(context), token)
        return np.flatnonzero(processor(logits, context._replace(state=state)) > -np.inf).tolist()

    assert (allowed(0, jnp.zeros(5)), allowed(2, jnp.zeros(5))) == ([1], [STOP])
    assert allowed(2, jnp.full(5, -jnp.inf)) == []


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ("(?=a)b", "needs look-around"),
        ("(a", "is malformed"),
        ("c", "can spell no text"),
        ({"const": [["c"]]}, "can spell no text"),
    ],
)
def test_what_cannot_be_enforced_is_refused(constraint, message):
    build = processors.regex if isinstance(constraint, str) else processors.json_schema
    with pytest.raises(ValueError, match=message):
        build(constraint, tokenizer_of(JSON_PIECES))


def test_a_table_that_is_too_large_is_refused():
    words = ["".join(letters) for letters in itertools.product("abcdefghijkl", repeat=4)]
    with pytest.raises(ValueError, match="would take over 1 GiB"):
        processors.json_schema({"enum": [f"{x} {x}" for x in words[:9000]]}, tokenizer_of(words))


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
