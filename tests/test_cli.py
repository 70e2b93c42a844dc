import re
import types

import jax
import jax.numpy as jnp
import pytest

import jax_paged_attn as jpa
from jax_paged_attn import cli
from jax_paged_attn.backends import selection
from jax_paged_attn.diagnostics import check, compiler
from tests.diagnostics.test_check import case_named
from tests.support.absent_chips import require

tokenizers = pytest.importorskip("tokenizers", reason="the command needs the `models` extra")
from tests.support import tiny  # noqa: E402

ABSENT = "mosaic_gpu" if jax.default_backend() == "tpu" else "mosaic_tpu"


@pytest.fixture
def model(tmp_path):
    return save_with_tokenizer(tmp_path)


def save_with_tokenizer(tmp_path):
    """A tiny checkpoint whose words are w0 to w49, each after a space."""
    words = tokenizers.models.WordLevel({f"▁w{i}": i for i in range(50)}, unk_token="▁w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast"}'
    )
    return str(tiny.save(tmp_path, "llama"))


def test_generate(model, capsys):
    assert cli.main(["generate", "--model", model, "--max-tokens", "3", "w3 w4", "w9"]) == 0
    engine = jpa.Engine(jpa.models.from_pretrained(model), eos_token_ids=[2])
    outputs = engine.generate([[3, 4], [9]], jpa.SamplingParams(temperature=0, max_tokens=3))
    first, second = ("".join(f" w{i}" for i in out.token_ids) for out in outputs)
    assert capsys.readouterr().out == f"w3 w4{first}\n\nw9{second}\n"


def test_generate_keeps_compiled_programs_in_the_users_cache(tmp_path, monkeypatch, capsys):
    def folder(enabled=True, chosen=None):
        def stop(*_, compilation_cache_dir, **__):
            raise KeyboardInterrupt(given.append(compilation_cache_dir))

        settings = {"jax_enable_compilation_cache": enabled, "jax_compilation_cache_dir": chosen}
        given, config = [], types.SimpleNamespace(**settings)
        monkeypatch.setattr(cli, "jax", types.SimpleNamespace(config=config))
        monkeypatch.setattr(cli, "LLM", stop)
        assert cli.main(["generate", "w1"]) == 130
        return given[0]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (folder(enabled=False), folder(chosen="elsewhere")) == (None, "elsewhere")
    assert folder() == tmp_path / "jax-paged-attn" and folder().is_dir()
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert folder() is None and "will not be kept" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "flags", "lines"),
    [
        ("v5e", ["--head-dim", "64"], ["backend +mosaic_tpu", r"write kernel +\d.* of VMEM"]),
        pytest.param(
            "sm_89",
            ["--head-dim", "64", "--mode", "decode"],
            [r"decode kernel +\d+ KiB of shared memory, \d+ registers, 0 bytes spilled"],
            marks=pytest.mark.gpu_compiler,
        ),
        ("v6e", ["--cache-dtype", "int8"], [r"backend +xla \(head_dim is 8"]),
    ],
)
def test_compile(target, flags, lines, model, capsys):
    require(target)
    assert cli.main(["compile", "--target", target, "--model", model, *flags]) == 0
    out = capsys.readouterr().out
    for line in *lines, "compiles +yes", "cache +updated in place":
        assert re.search(line, out, re.M), out


@pytest.mark.slow
def test_compile_reports_a_refusal(capsys):
    assert cli.main(["compile", "--target", "cpu", "--implementation", "mosaic_tpu"]) == 1
    assert re.search("compiles +no: mosaic_tpu cannot serve", capsys.readouterr().out)


@pytest.mark.optimized
@pytest.mark.slow
def test_compile_notices_a_copied_cache(monkeypatch):
    honest = compiler.write_kv

    def reversing(cache, *args, **options):
        return jax.tree.map(lambda pool: pool[::-1], honest(cache, *args, **options))

    monkeypatch.setattr(compiler, "write_kv", reversing)
    sizes = "num_heads", "num_kv_heads", "head_dim", "v_head_dim", "page_size", "max_kv_len"
    request = dict.fromkeys([*sizes, "max_tokens", "max_seqs"], 16)
    options = {
        "target": "cpu",
        "dtype": "float32",
        "cache_dtype": "int8",
        "mode": "decode",
        "implementation": None,
    }
    assert "COPIED" in str(compiler.report(types.SimpleNamespace(**request, **options)))


@pytest.mark.parametrize("fault", [lambda out: out * 1.05, lambda out: out.at[0].set(jnp.nan)])
def test_check_fails_on_a_wrong_backend(fault, monkeypatch, capsys):
    class Faulty(jpa.backends.Reference):
        def extend(self, call):
            out, lse = super().extend(call)
            return fault(out), lse

    monkeypatch.setitem(selection.BY_NAME, "xla", Faulty())
    monkeypatch.setattr(check, "CASES", check.CASES[:3])
    assert cli.main(["check", "--implementation", "xla"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_check_shows_what_it_skipped_and_does_not_count_it(monkeypatch, capsys):
    monkeypatch.setattr(check, "CASES", [check.CASES[0], case_named("batch_invariant")])
    assert cli.main(["check", "--implementation", "reference"]) == 0
    ran, skipped, total, skips = capsys.readouterr().out.splitlines()
    assert re.match(r"ok +reference +prefill, decode .* error \d+% of tolerance", ran)
    assert re.match("skipped +reference +batch_invariant +it has no batch_invariant", skipped)
    assert total.startswith("1 of 1 batches match") and skips.startswith("1 skipped by reference")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], "required"),
        (["generate", "--implementation", "flash", "w1"], "invalid choice"),
        (["compile", "--target", "v3"], "invalid choice"),
        (["compile", "--target", "cpu", "--num-heads", "9"], "no multiple of num_kv_heads 8"),
        (["check", "--interpret"], "--interpret needs --implementation"),
        (
            ["check", "--implementation", ABSENT],
            "cannot serve any case of the check: the target is",
        ),
        (["generate", "--model", "./nowhere", "w1"], "nowhere is not a folder"),
        (["generate", "--model", "MODEL", ""], "prompts[0] is empty"),
        (["generate", "--model", "MODEL", "--max-tokens", "0", "w1"], "max_tokens"),
        (
            ["generate", "--model", "MODEL", "--implementation", "mosaic_tpu", "--interpret", "w1"],
            "head_dim is 8",
        ),
    ],
)
def test_an_error_is_one_line(arguments, named, model, capsys):
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(cli.main([model if a == "MODEL" else a for a in arguments]))
    out, err = capsys.readouterr()
    assert (exit.value.code, out, err.count("\n")) == (2, "", 1)
    assert named in err
