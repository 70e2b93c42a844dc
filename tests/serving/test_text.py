"""Streamed text, and where it stops."""

import itertools
import random

import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.detokenizer import Detokenizer, OutputText
from tests.serving.toy import greedy, interrupted
from tests.serving.words import CALL, Counter


class Bytes:
    """A token for each byte, and 256 as a special token. It notes how much it is given."""

    def __init__(self):
        self.decoded = 0

    def decode(self, tokens, **_):
        self.decoded += len(tokens)
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


class ByteFallback(Bytes):
    """As Llama 2's and Gemma's: one bad byte turns its whole run of bytes into U+FFFD."""

    def decode(self, tokens, **_):
        try:
            return bytes(tokens).decode()
        except UnicodeDecodeError:
            return "\ufffd" * len(tokens)


class Straddling(Bytes):
    """Token 0 is the last byte of 語 and the first two of the next."""

    def decode(self, tokens, **_):
        return super().decode([b for t in tokens for b in ([t] if t else b"\x9e\xe8\xaa")])


def grow(prompt, new, stops=(), tokenizer=None):
    """The text after each token, up to a stop string."""
    text = OutputText(Detokenizer(tokenizer or Bytes()), len(prompt), stops)
    tokens, seen = list(prompt), []
    for i, token in enumerate(new):
        tokens.append(token)
        text.read(tokens, len(tokens), final=i == len(new) - 1)
        seen.append("".join(text.pieces))
        if text.has_stop:
            break
    return seen


def test_streamed_text_never_splits_a_character():
    assert grow(b"x", "é語🙂".encode()) == ["", *["é"] * 3, *["é語"] * 4, "é語🙂"]


def test_the_start_of_a_stop_string_is_held_back_until_it_is_settled():
    assert grow(b"ab", b"cabxabcd", ["abc"]) == ["c", "c", "c", *["cabx"] * 4]
    assert grow(b"x", b"cab", ["abc"]) == ["c", "c", "cab"]


def test_streamed_text_only_grows_and_ends_as_a_whole_decoding_does():
    rng, pieces = random.Random(0), [b"a", b"b", "é".encode(), "🙂".encode(), b"\xe8", [256]]
    for _ in range(300):
        new = [token for piece in rng.choices(pieces, k=8) for token in piece]
        seen = grow(b"x", new, ["aéb", "🙂a"])
        whole = Bytes().decode(new[: len(seen)])
        assert seen[-1] == whole.removesuffix("aéb").removesuffix("🙂a")
        assert all(later.startswith(text) for text, later in itertools.pairwise(seen))


def test_long_runs_of_broken_characters_end_as_a_whole_decoding_does():
    rng, pieces = random.Random(0), [b"\xff", b"\x80", b"\xf0\x9f", "\ufffd".encode(), [256]]
    for _ in range(200):
        run = [token for piece in rng.choices(pieces, k=rng.randrange(30)) for token in piece]
        new = [*run, *"🙂".encode(), *run]
        assert grow(b"x", new)[-1] == Bytes().decode(new)


def test_valid_text_survives_a_tokenizer_that_falls_back_to_bytes():
    rng = random.Random(0)
    for _ in range(300):
        prompt, new = ("".join(rng.choices("\ufffd\n🙂é", [9, 1, 1, 1], k=k)) for k in (2, 12))
        assert grow(prompt.encode(), new.encode(), tokenizer=ByteFallback())[-1] == new


def test_tokens_may_all_end_inside_a_character():
    assert grow(b"x", [0xE8, 0xAA, *[0] * 30, 0x9E], tokenizer=Straddling())[-1] == "語" * 31


@pytest.mark.parametrize("token", [ord("a"), 0xFF, 256])
def test_a_token_takes_no_more_decoding_for_what_came_before(token):
    short, long = Bytes(), Bytes()
    grow([token] * 10, [token] * 200, ["stop"], short)
    grow([token] * 10_000, [token] * 2000, ["stop"], long)
    assert long.decoded / 2000 < 1.1 * short.decoded / 200


@pytest.fixture(scope="module")
def counting(llm):
    sizes = {"num_pages": 8, "max_num_seqs": 1, "max_num_batched_tokens": 16}
    return jpa.Engine(Counter(), tokenizer=llm.tokenizer, **sizes)


@pytest.mark.parametrize(
    ("options", "last", "text"),
    [
        ({"stop": "<|call|>"}, CALL, " w38 w39"),
        ({"stop": "w39<|call|> w4"}, 41, " w38 "),
        ({"stop": "9 w41"}, 41, " w38 w3"),  # As the text reads.
        ({"stop": ["call", "w42"]}, 42, " w38 w39 w41 "),  # Part of a special token is not seen.
        ({"stop_token_ids": [39]}, 39, " w38"),
        ({"stop_token_ids": [39], "stop": "w38 never"}, 39, " w38"),
    ],
    ids=str,
)
def test_where_the_text_stops(counting, options, last, text):
    parts = list(counting.stream([[37]], greedy(8, **options)))
    (whole,) = counting.generate([[37]], greedy(8, **options))
    for out in parts[-1], whole:
        assert (out.token_ids, out.text) == (list(range(38, last + 1)), text)
        assert out.finish_reason == "stop"
    assert "".join(part.new_text for part in parts) == text


@pytest.mark.parametrize("stop", [(), "w6 never"])
def test_ctrl_c_at_any_line_of_the_last_step_loses_no_text(counting, stop):
    for line in itertools.count(1):
        counting.add_request([4], greedy(2, stop=stop))
        outputs = counting.step()
        got_there = interrupted(lambda seen=outputs: seen.extend(counting.step()), line)
        while counting.num_unfinished:
            outputs += counting.step()
        assert "".join(out.new_text for out in outputs) == outputs[-1].text == " w5 w6", line
        if not got_there:
            break
    assert line > 100
