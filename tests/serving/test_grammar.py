"""Regexes and JSON schemas on a model with random weights, checked by `re` and `jsonschema`."""

import json
import re

import pytest

pytest.importorskip("llguidance", reason="grammars need the `grammar` extra")
import jsonschema
import tokenizers
import transformers

import jax_paged_attn as jpa
from tests.serving.toy import Toy, finish, make_engine

pytestmark = pytest.mark.slow

PIECES = ['{"', '": ', ', "', "true", "false", "null", "12", "ab", "abc", '"}', "é"]
EOS = 256 + len(PIECES)
VOCAB = EOS + 6  # The model's is padded.
SMALL = {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = [
    {
        "type": "object",
        "properties": {"a": SMALL, "name": {"type": "string", "maxLength": 3}},
        "required": ["a", "name"],
        "additionalProperties": False,
    },
    {"type": "array", "items": {"enum": ["é", "ab", None, 12]}, "minItems": 1, "maxItems": 4},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^(ab|c){2,5}$"}]},
    {"$defs": {"x": SMALL}, "type": "array", "items": {"$ref": "#/$defs/x"}, "maxItems": 3},
]
CHAIN = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(1500)}
REGEXES = [r"(abc){3,6}é", r"[0-9]{3}-[0-9]{2}", "yes|no|語"]


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte and for each of `PIECES`, and then EOS."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [bytewise.pre_tokenize_str(piece)[0][0] for piece in PIECES]
    vocab = {piece: i for i, piece in enumerate([*sorted(bytewise.alphabet()), *pieces])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    inner.pre_tokenizer, inner.decoder = bytewise, tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>")


@pytest.fixture(scope="module")
def engines(tokenizer):
    model, options = Toy(vocab=VOCAB), {"tokenizer": tokenizer, "eos_token_ids": [EOS]}
    return [make_engine(model, num_speculative_tokens=k, **options) for k in (None, 2)]


@pytest.fixture(params=["plain", "drafts"])
def engine(request, engines):
    engine = engines[request.param == "drafts"]
    yield engine
    assert (engine.num_unfinished, engine.num_free_pages) == (0, 16)


def free(seed):
    return jpa.SamplingParams(seed=seed, max_tokens=12, ignore_eos=True)


@pytest.mark.cases(exhaustive="drafts")
def test_200_outputs_parse_beside_free_requests_whose_tokens_do_not_change(engine, engines):
    grammars = [{"json_schema": x} for x in SCHEMAS] * 25 + [{"regex": x} for x in REGEXES] * 4
    held = [
        jpa.SamplingParams(seed=i, n=2, max_tokens=None, ignore_eos=i % 5 == 0, **grammar)
        for i, grammar in enumerate(grammars)
    ]
    params = [x for i, one in enumerate(held) for x in [one, free(i)][: 1 + (i % 3 == 0)]]
    prompts = [[i % 50 + 1] * (1 + i % 19) for i in range(len(params))]
    before, texts = engine.stats, set()
    for out in engine.generate(prompts, params):
        own = params[out.prompt_index]
        if own.json_schema:
            jsonschema.validate(json.loads(out.text), json.loads(own.json_schema))
            texts.add(out.text)
        elif own.regex:
            assert re.fullmatch(own.regex, out.text)
        if own.json_schema or own.regex:
            assert out.finish_reason == "stop" and (out.token_ids[-1] == EOS) != own.ignore_eos
        if out.prompt_index < 30 or not (own.json_schema or own.regex):
            solo = engines[0].generate([prompts[out.prompt_index]], own)[out.index]
            assert out.token_ids == solo.token_ids
    assert len(texts) > 80 and engine.stats.preemptions > before.preemptions
    assert (engine.stats.accepted_draft_tokens > 0) == (engine is engines[1])


def test_a_request_that_runs_out_of_tokens_ends_alone(engine, engines, tokenizer):
    (a,) = tokenizer.encode("a")
    stuck = [
        jpa.SamplingParams(regex="a{5}[bc]", allowed_token_ids=[a]),
        jpa.SamplingParams(regex="a{1,5}", min_tokens=6),
    ]
    ids = [engine.add_request([a] * 6, params) for params in (*stuck, free(0))]
    outputs = finish(engine, overlap=True)
    for request, name in zip(ids, ["allowed_token_ids", "min_tokens"], strict=False):
        out = outputs[request]
        assert (out.text, out.finish_reason) == ("aaaaa", "error")
        assert out.error == f"no token is allowed after 5 tokens, under its {name} and regex"
    assert outputs[ids[2]].token_ids == engines[0].generate([[a] * 6], free(0))[0].token_ids


def test_a_stop_token_of_the_text_ends_it_only_where_it_is_whole(engines, tokenizer):
    params = jpa.SamplingParams(
        regex="[ab]{4}x*", stop_token_ids=(b := tokenizer.encode("b")), logit_bias={b[0]: 50}
    )
    (out,) = engines[0].generate([[1]], params)
    assert re.fullmatch("[ab]{4}", out.text) and out.token_ids[-1:] == b


def test_a_pydantic_model_is_a_schema(engines):
    pydantic = pytest.importorskip("pydantic")

    class Answer(pydantic.BaseModel, extra="forbid"):
        ok: bool

    (out,) = engines[0].generate([[1]], jpa.SamplingParams(json_schema=Answer))
    assert isinstance(Answer.model_validate_json(out.text).ok, bool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "the regex of token_ids cannot be compiled.*unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "(" * 5000 + ")" * 5000}, "cannot be compiled"),
        ({"regex": "a" * 70000}, "70000 characters, but may have at most 65536"),
        ({"regex": "", "ignore_eos": True}, "only an empty text"),
        ({"regex": "[ab]", "allowed_token_ids": [0]}, "cannot start: no token is allowed"),
        ({"regex": "a", "json_schema": {}}, "both given"),
        ({"json_schema": "{"}, "json_schema is not JSON"),
        ({"json_schema": "[" * 60000}, "json_schema is not JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": {"enum": [{1}]}}, "json_schema is not JSON"),
        ({"json_schema": {"type": "colour"}}, "json_schema of token_ids cannot be compiled"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": SMALL | {"minimum": 200}}, "cannot be compiled"),
        ({"json_schema": {"$ref": "#/$defs/none"}}, "cannot be compiled"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "could nest 6001 levels deep"),
        ({"json_schema": {"$ref": "#"}}, "cannot (be compiled|start)"),
    ],
    ids=lambda x: str(x)[:40],
)
def test_a_bad_grammar_is_refused_and_disturbs_no_other_request(engines, options, message):
    engine = engines[0]
    other = engine.add_request([1], free(0))
    engine.step(overlap=True)
    with pytest.raises(ValueError, match=message):
        engine.add_request([1], jpa.SamplingParams(**options))
    assert finish(engine)[other].token_ids == engine.generate([[1]], free(0))[0].token_ids
