import jax
import pytest

from jaxspec import Finish, ModelDrafter, generate
from tests.toy import Trigram

KEY, COUNTER = jax.random.key(0), Trigram.counting()


class Letters:
    """Token 4 is half of a character, and token 5 the rest."""

    def decode(self, tokens, skip_special_tokens):
        pieces = [b"a", b"b", b"cc", b"dD", b"\xc3", b"\xa9", b"g", b"h", b"i", b"j"]
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")


def count(**options):
    """Five tokens a step, from 1."""
    options = {"max_new_tokens": 30, "logprobs": True, "tokenizer": Letters()} | options
    return generate(KEY, COUNTER, ModelDrafter(COUNTER), [0], **options)


@pytest.mark.parametrize(
    ("options", "length", "accepted", "finish"),
    [
        ({"stop_sequences": [[2, 3]]}, 3, 3, Finish.STOP_SEQUENCE),
        ({"stop_sequences": [[9, 0], [4, 5, 6]]}, 6, 5, Finish.STOP_SEQUENCE),
        ({"stop_sequences": [[0, 1]]}, 11, 9, Finish.STOP_SEQUENCE),  # not within the prompt
        ({"stop_sequences": [[3, 2]]}, 30, 24, Finish.LENGTH),
        ({"stop_sequences": [[2, 3]], "max_new_tokens": 3}, 3, 3, Finish.STOP_SEQUENCE),
        ({"stop_sequences": [[2, 3]], "stop_tokens": [3]}, 3, 3, Finish.STOP_TOKEN),
        ({"stop_sequences": [[2, 3]], "stop_tokens": [4]}, 3, 3, Finish.STOP_SEQUENCE),
        ({"stop_strings": "cd"}, 3, 3, Finish.STOP_SEQUENCE),
        ({"stop_strings": ["zz", "Dég"]}, 6, 5, Finish.STOP_SEQUENCE),
    ],
)
@pytest.mark.parametrize("streams", [False, True])
def test_the_output_ends_with_the_first_stop(options, length, accepted, finish, streams):
    seen = []
    result = count(**options, stream=(lambda _, new: seen.extend(new)) if streams else None)
    assert (result.tokens, result.finish) == ([i % 10 for i in range(1, length + 1)], finish)
    assert (result.num_steps, result.num_accepted) == (-(-length // 5), accepted)
    assert (result.logprobs, seen) == ([0] * length, result.tokens * streams)


def test_a_stream_cancels_its_own_sequence_and_frees_its_slot():
    def cancel_the_second(index, tokens):
        return Finish.CANCELLED if index == 1 else Finish.CANCELLED.value  # as `write` might give

    options = {"max_new_tokens": 4, "batch_size": 2, "stream": cancel_the_second}
    results = generate(KEY, COUNTER, None, [[0], [5]], n=2, **options)
    texts = [[sample.tokens for sample in samples] for samples in results]
    assert texts == [[[1, 2, 3, 4], [1]], [[6, 7, 8, 9]] * 2]
    assert results[0][1].finish == Finish.CANCELLED


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_tokens": [[2, 3]]}, "for one prompt, .* use stop_sequences or stop_strings"),
        ({"stop_sequences": [2, 3]}, r"stop_sequences\[0\] must be a list of token ids"),
        ({"stop_sequences": [[]]}, r"stop_sequences\[0\] must have at least one token"),
        ({"stop_strings": [""]}, "stop_strings must be strings that are not empty"),
        ({"stop_strings": "a", "tokenizer": None}, "stop_strings need a tokenizer"),
    ],
)
def test_bad_stops_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        count(**options)
