"""`LLM`: prompts, chat, and the keywords that users bring from other libraries."""

import dataclasses
import re
import warnings

import numpy as np
import pytest
from flax import linen, nnx

import jax_paged_attn as jpa
from jax_paged_attn.serving import llm as llm_module
from tests.serving.words import BOS, SPECIAL
from tests.support import oracle

MESSAGES = [{"role": "w3", "content": "w5 w6"}]
RENDERED = [BOS, 3, 5, 6, 7]


def params(**options):
    return jpa.SamplingParams(**{"seed": 0, "max_tokens": 8, "ignore_eos": True} | options)


def drawn(outputs):
    """Tokens alone may not tell two prompts apart."""
    return [(out.token_ids, out.logprobs) for out in outputs]


def test_a_stream_adds_up_to_the_text_and_a_stop_string_cuts_both(llm):
    (out,) = llm.generate("w3 w4", params())
    assert out.text == "".join(f" w{token}" for token in out.token_ids if token not in SPECIAL)
    assert "".join(part.new_text for part in llm.stream("w3 w4", params())) == out.text
    stop = f"{out.token_ids[3]} w{out.token_ids[4]}"
    parts = list(llm.stream("w3 w4", params(stop=stop)))
    assert (parts[-1].token_ids, parts[-1].finish_reason) == (out.token_ids[:5], "stop")
    assert "".join(part.new_text for part in parts) == out.text.partition(stop)[0]


def test_chat_uses_the_template(llm):
    (want,) = llm.generate([RENDERED], params())
    outputs = llm.chat(MESSAGES, params()) + llm.chat([MESSAGES, MESSAGES], params())
    assert [out.text for out in outputs] == [want.text] * 3
    assert list(llm.stream_chat(MESSAGES, params()))[-1].text == want.text
    for bad in "w1", [], [[]]:
        with pytest.raises(ValueError, match="messages must be"):
            llm.chat(bad)


def test_the_decoder_takes_embeddings(llm):
    prompt = jpa.Prompt([3, 0, 5], llm.model.embed.embedding[9:10], [False, True, False])
    got, want = llm.generate([prompt, [3, 9, 5]], params())
    assert got.logprobs == pytest.approx(want.logprobs, abs=1e-5 + oracle.SLACK.lse)


@pytest.mark.parametrize(
    "keywords",
    [
        {"sampling_params": params(max_tokens=3)},
        {"params": params(), "max_tokens": 3},
        {"params": [params()], "max_tokens": 3},
        {"seed": 0, "max_tokens": 3, "ignore_eos": True},
    ],
    ids=" ".join,
)
def test_vllms_spellings_are_honoured(llm, keywords):
    want = drawn(llm.generate([RENDERED], params(max_tokens=3)))
    assert drawn(llm.chat(MESSAGES, use_tqdm=False, **keywords)) == want
    assert drawn(llm.generate([RENDERED], use_tqdm=False, **keywords)) == want
    assert drawn(list(llm.stream_chat(MESSAGES, **keywords))[-1:]) == want


@pytest.mark.parametrize(
    ("keywords", "prompt"),
    [
        ({"thinking": True}, [BOS, 3, 5, 6, 8, 7]),
        ({"chat_template_kwargs": {"thinking": True}}, [BOS, 3, 5, 6, 8, 7]),
        ({"chat_template": "w{{ n }}", "n": 9}, [9]),  # The template's, if it reads it.
        ({"chat_template": "{% generation %}w{{ a }}{% endgeneration %}", "a": 9}, [9]),
        ({"tools": None}, RENDERED),
    ],
    ids=str,
)
def test_keywords_reach_the_template_that_reads_them(llm, keywords, prompt):
    assert drawn(llm.chat(MESSAGES, params(), **keywords)) == drawn(
        llm.generate([prompt], params())
    )


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"max_new_tokens": 3}, "max_new_tokens"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"max_length": 3}, "max_tokens limits the answer"),
        ({"thinking": True, "chat_template_kwargs": {"thinking": False}}, "both"),
        ({"params": params(), "sampling_params": params()}, "both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_keyword_that_nothing_reads_is_refused(llm, keywords, named):
    for method in llm.chat, llm.stream_chat:
        with pytest.raises(TypeError, match=named):
            method(MESSAGES, **keywords)


def test_vllms_dicts_are_the_prompts_that_they_hold(llm):
    want = drawn(llm.generate([[BOS, 3, 4]], params()))
    for prompt in {"prompt": "w3 w4"}, {"prompt_token_ids": [BOS, 3, 4]}:
        assert drawn(llm.generate(prompt, params())) == want
        assert drawn(llm.generate([prompt], params())) == want


def test_other_containers_are_not_taken_for_their_keys(llm):
    for prompts, named in [
        (llm.tokenizer("w3"), 'pass its "input_ids"'),
        ([llm.tokenizer("w3")], 'pass its "input_ids"'),
        ({"prompt": "w3", "cache_salt": "a"}, "keys 'prompt', 'cache_salt'"),
        (MESSAGES, "goes to LLM.chat"),
        ({"w3", "w4"}, "the set"),
        (b"w3", "the bytes"),
        ([3, 4], r"one list of token ids; pass \[token_ids\]"),
        (np.array([3, 4]), "one list of token ids"),
    ]:
        for method in llm.generate, llm.stream:
            with pytest.raises(TypeError, match=named):
                method(prompts)
    with pytest.raises(TypeError, match="is one dict"):
        llm.chat(MESSAGES[0])
    with pytest.raises(TypeError, match="is text, but an Engine takes token ids"):
        llm.engine.generate(["w3"])


def test_a_lone_surrogate_is_named(llm):
    for call in (
        lambda text: llm.generate(text),
        lambda text: llm.chat([{"role": "w3", "content": text}]),
        lambda text: jpa.SamplingParams(stop=text),
    ):
        with pytest.raises(ValueError, match=r"lone surrogate '\\ud83d' at character 3"):
            call("w3 \ud83d")


@pytest.mark.every_jax  # For its three versions of Python.
def test_a_rendered_template_gets_one_bos(llm):
    text = llm.tokenizer.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    with warnings.catch_warnings(action="error"):
        assert drawn(llm.generate(text, params())) == drawn(llm.chat(MESSAGES, params()))
    with pytest.warns(UserWarning, match="two BOS") as caught:
        llm.generate([llm.tokenizer.encode(text)], params())
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seq": 4},
        {"max_num_seqs": 0},
        {"page_size": "16"},
        {"max_model_len": 10**6},
        {"eos_token_ids": ["</s>"]},
        {"cache_options": {"dtpye": "int8"}},
        {"memory_fraction": 2},
    ],
    ids=str,
)
def test_options_are_checked_before_the_weights_are_loaded(folder, monkeypatch, options):
    monkeypatch.setattr(llm_module, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}|dtpye"):
        jpa.LLM(folder, **options)


def test_an_assigned_model_is_served(llm, monkeypatch):
    before, other = drawn(llm.generate("w3", params())), nnx.clone(llm.model)
    other.embed.embedding[...] *= -1
    with monkeypatch.context() as patch:
        patch.setattr(llm, "model", other)
        assert drawn(llm.generate("w3", params())) != before
        patch.delattr(llm, "model")
        assert drawn(llm.generate("w3", params())) != before
    assert drawn(llm.generate("w3", params())) == before


def test_a_templates_own_variables_are_no_keywords(llm):
    template = "{% if messages[1] %}{% set n = 4 %}{% else %}{% set n = 5 %}{% endif %}w{{ n }}"
    assert len(llm.chat(MESSAGES, params(), chat_template=template, n=2)) == 2
    with pytest.raises(TypeError, match="'name'"):
        llm.chat(MESSAGES, chat_template=re.sub(r"\bn\b", "name", template), name=3)
    default = "{% if n is not defined %}{% set n = 4 %}{% endif %}w{{ n }}"
    got = llm.chat(MESSAGES, params(), chat_template=default, n=9)
    assert drawn(got) == drawn(llm.generate([[9]], params()))


def test_a_messages_text_reaches_the_prompt_or_is_refused(llm):
    want = drawn(llm.chat(MESSAGES, params()))
    parts = {"role": "w3", "content": [{"type": "text", "text": "w5 w6"}]}
    for message in parts, dataclasses.make_dataclass("Message", ["role", "content"])(**MESSAGES[0]):
        assert drawn(llm.chat([message], params(), add_generation_prompt=1, tools=())) == want
    reads_parts = "{{ messages[0].content | map(attribute='text') | join }}"
    got = llm.chat([parts], params(), chat_template=reads_parts)
    assert drawn(got) == drawn(llm.generate([[5, 6]], params()))
    with pytest.raises(ValueError, match='needs a "content"'):
        llm.chat([{"role": "user", "text": "w5"}])
    with pytest.raises(ValueError, match="takes only text"):
        llm.chat([{"role": "user", "content": [{"type": "image_url"}]}])


def test_what_is_no_nnx_module_is_named():
    with pytest.raises(TypeError, match="Dense is a Linen module"):
        jpa.Engine(linen.Dense(3))
    with pytest.raises(TypeError, match="LLM loads a checkpoint"):
        jpa.Engine("org/model")
