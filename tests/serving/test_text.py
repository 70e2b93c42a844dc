"""Streamed text, stop strings and chat."""

import itertools
import json
import random

import pytest

import jax_paged_attn as jpa
from jax_paged_attn.serving.text import Text
from tests import oracle

tokenizers = pytest.importorskip("tokenizers", reason="text needs the `models` extra")
from tests import tiny  # noqa: E402

TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{{ 'w7' if add_generation_prompt }}"
)


class Bytes:
    """A token for each byte, and 256 as a special token."""

    def decode(self, tokens, **_):
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


def grow(prompt, new, stops=()):
    """The text after each token, up to a stop string."""
    text, tokens, seen = Text(Bytes(), len(prompt), stops), list(prompt), []
    for i, token in enumerate(new):
        tokens.append(token)
        stopped = text.has_stop(tokens)
        seen.append(text.visible(tokens, final=stopped or i == len(new) - 1))
        if stopped:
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


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """A tiny checkpoint whose words are w0 to w49, each after a space."""
    folder = tmp_path_factory.mktemp("llm")
    words = tokenizers.models.WordLevel({f"▁w{i}": i for i in range(50)}, unk_token="▁w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return jpa.LLM(tiny.save(folder, "llama"), None, "reference", num_pages=8, max_num_seqs=1)


def params(**options):
    return jpa.SamplingParams(seed=0, max_tokens=8, ignore_eos=True, **options)


def test_a_stream_adds_up_to_the_text_and_a_stop_string_cuts_both(llm):
    (out,) = llm.generate("w3 w4", params())
    assert out.text == "".join(f" w{token}" for token in out.token_ids)
    assert "".join(part.new_text for part in llm.stream("w3 w4", params())) == out.text
    stop = f"{out.token_ids[3]} w{out.token_ids[4]}"
    parts = list(llm.stream("w3 w4", params(stop=stop)))
    assert (parts[-1].token_ids, parts[-1].finish_reason) == (out.token_ids[:5], "stop")
    assert "".join(part.new_text for part in parts) == out.text.partition(stop)[0]


def test_chat_uses_the_template(llm):
    messages = [{"role": "w1", "content": "w5 w6"}]
    (want,) = llm.generate([[1, 5, 6, 7]], params())
    outputs = llm.chat(messages, params()) + llm.chat([messages, messages], params())
    assert [out.text for out in outputs] == [want.text] * 3
    assert list(llm.stream_chat(messages, params()))[-1].text == want.text
    for bad in "w1", [], [[]]:
        with pytest.raises(ValueError, match="messages must be"):
            llm.chat(bad)


def test_the_decoder_takes_embeddings(llm):
    prompt = jpa.Prompt([3, 0, 5], llm.model.embed.embedding[9:10], [False, True, False])
    got, want = llm.generate([prompt, [3, 9, 5]], params())
    assert got.logprobs == pytest.approx(want.logprobs, abs=1e-5 + oracle.SLACK.lse)
