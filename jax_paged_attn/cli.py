"""The `jax-paged-attn` command."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax

from jax_paged_attn.backends.pallas import PallasBackend
from jax_paged_attn.backends.selection import BY_NAME, Implementation
from jax_paged_attn.common import checks
from jax_paged_attn.diagnostics.check import Skipped, check
from jax_paged_attn.diagnostics.chips import CHIPS
from jax_paged_attn.diagnostics.report import compile_report
from jax_paged_attn.models.checkpoint import read_config
from jax_paged_attn.serving.llm import LLM
from jax_paged_attn.serving.request import SamplingParams, check_unicode
from jax_paged_attn.sharding.axis import divides, indivisible
from pallas_kernels.formats import EIGHT_BIT

_PROGRAM = "jax-paged-attn"
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_INTERPRETED_POOL_TOKENS = 2048  # The interpreters copy the pool for every kernel.
_DTYPES = "bfloat16", "float16", "float32"
_LLAMA_3_8B = {"num_heads": 32, "num_kv_heads": 8, "head_dim": 128}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_PROGRAM}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    backend = _Parser(add_help=False)
    backend.add_argument(
        "--implementation", choices=BY_NAME, help="the backend (default: the fastest here)"
    )
    backend.add_argument(
        "--interpret", action="store_true", help="run mosaic_tpu or mosaic_gpu on the CPU, slowly"
    )
    parser = _Parser(prog=_PROGRAM, description="Paged attention for JAX.")
    commands = parser.add_subparsers(required=True, metavar="{generate,check,compile}")

    generate = commands.add_parser(
        "generate", parents=[backend], help="continue prompts in one batch"
    )
    generate.add_argument(
        "prompts", nargs="+", metavar="PROMPT", help="text to continue, as it stands"
    )
    generate.add_argument(
        "--model", default=_DEFAULT_MODEL, help="a Hub name or a folder (default: %(default)s)"
    )
    generate.add_argument("--revision", help="the model's branch, tag or commit on the Hub")
    generate.add_argument(
        "--dtype",
        choices=_DTYPES,
        help="default: float32 on a CPU without --interpret, else bfloat16",
    )
    generate.add_argument(
        "--max-tokens", type=int, help="new tokens per prompt (default: 32, or 4 with --interpret)"
    )
    generate.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    generate.add_argument("--seed", type=int, help="for a temperature above 0")
    generate.add_argument(
        "--max-num-batched-tokens", type=int, help="the most tokens in a step (default: 512)"
    )
    generate.add_argument(
        "--tensor-parallel", type=int, metavar="N", help="shard the model over N devices"
    )
    generate.set_defaults(run=_generate)

    compare = commands.add_parser(
        "check", parents=[backend], help="compare a backend with the reference"
    )
    compare.set_defaults(run=_check)
    _add_compile(commands.add_parser("compile", help="compile for a chip that need not be here"))
    return parser


def _add_compile(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", required=True, choices=CHIPS, help="a TPU generation or a GPU architecture")
    add("--model", help="a Hub name or a folder, for its heads (default: Llama-3-8B's)")
    for name in *_LLAMA_3_8B, "v_head_dim":
        add(f"--{name.replace('_', '-')}", type=int, help="in place of the model's")
    add("--dtype", choices=_DTYPES, help="default: bfloat16")
    add("--cache-dtype", choices=[*_DTYPES, *map(str, EIGHT_BIT)], help="default: --dtype")
    add("--page-size", type=int, help="default: 128 on a TPU, else 64")
    add("--max-tokens", type=int, help="rows in a step (default: 512)")
    add("--max-seqs", type=int, help="sequences in a step (default: 64)")
    add("--max-kv-len", type=int, help="the longest context (default: 8192)")
    add("--mode", choices=["mixed", "decode", "extend"], help="default: mixed")
    add("--implementation", choices=BY_NAME, help="the backend (default: the fastest there)")
    add("--tensor-parallel", type=int, metavar="N", help="compile one of N chips' share of heads")
    parser.set_defaults(run=_compile)


def _implementation(args: argparse.Namespace) -> Implementation:
    if not args.interpret:
        return args.implementation
    backend = BY_NAME.get(args.implementation)
    if not isinstance(backend, PallasBackend):
        raise ValueError("--interpret needs --implementation mosaic_tpu or mosaic_gpu")
    return type(backend)(interpret=True)


def _mesh(devices: int | None) -> jax.sharding.Mesh | None:
    if devices is None:
        return None
    if checks.integer("--tensor-parallel", devices) > jax.device_count():
        hint = f"; JAX_NUM_CPU_DEVICES={devices} makes more" * (jax.default_backend() == "cpu")
        raise ValueError(
            f"--tensor-parallel is {devices}, but jax.device_count() is {jax.device_count()}{hint}"
        )
    return jax.make_mesh((devices,), ("model",), devices=jax.devices()[:devices])


def _heads_per_device(heads: dict[str, Any], devices: int) -> dict[str, int]:
    queries, kv_heads = (checks.integer(x, heads[x]) for x in ("num_heads", "num_kv_heads"))
    if not divides(checks.integer("--tensor-parallel", devices), kv_heads, [queries]):
        raise indivisible("--tensor-parallel", devices, kv_heads, {"num_heads": queries})
    return {"num_heads": queries // devices, "num_kv_heads": max(kv_heads // devices, 1)}


def _cache_dir() -> Path | None:
    """Where compiled programs are kept between runs. JAX's own settings come first."""
    config: Any = jax.config
    if not config.jax_enable_compilation_cache or config.jax_compilation_cache_dir:
        return config.jax_compilation_cache_dir
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), _PROGRAM)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it holds is run as code.
    except OSError as error:
        print(f"{_PROGRAM}: compiled programs will not be kept: {error}", file=sys.stderr)
        return None
    return folder


def _generate(args: argparse.Namespace) -> int:
    max_tokens = (4 if args.interpret else 32) if args.max_tokens is None else args.max_tokens
    params = SamplingParams(temperature=args.temperature, max_tokens=max_tokens, seed=args.seed)
    options: dict[str, Any] = (
        {"num_pages": _INTERPRETED_POOL_TOKENS // 64, "page_size": 64} if args.interpret else {}
    )
    if args.max_num_batched_tokens is not None:
        options["max_num_batched_tokens"] = args.max_num_batched_tokens
    for prompt in args.prompts:  # Bytes that are not UTF-8 arrive as lone surrogates.
        check_unicode("PROMPT", prompt)
    implementation, mesh = _implementation(args), _mesh(args.tensor_parallel)
    options["compilation_cache_dir"] = _cache_dir()
    llm = LLM(args.model, args.dtype, implementation, mesh, revision=args.revision, **options)
    started = time.perf_counter()
    outputs = llm.generate(args.prompts, params, progress=sys.stderr.isatty())
    seconds = time.perf_counter() - started
    print(*(f"{p}{out.text}" for p, out in zip(args.prompts, outputs, strict=True)), sep="\n\n")
    tokens = sum(len(out.token_ids) for out in outputs)
    print(f"\n{tokens} tokens in {seconds:.1f} s, compilation included", file=sys.stderr)
    return 0


def _check(args: argparse.Namespace) -> int:
    implementation, findings = _implementation(args), []
    skips: list[Skipped] = []

    def show_skip(skip: Skipped) -> None:
        skips.append(skip)
        print(f"{'skipped':8} {skip.backend:10} {skip.case:36} {skip.reason}", flush=True)

    for finding in check(implementation, on_skip=show_skip):
        findings.append(finding)
        verdict = "ok" if finding.passed else "MISMATCH"
        print(
            f"{verdict:8} {finding.backend:10} {finding.case:36} "
            f"error {finding.error:.0%} of tolerance",
            flush=True,
        )
    passed = sum(finding.passed for finding in findings)
    where = "the interpreter" if args.interpret else jax.devices()[0].device_kind
    print(
        f"{passed} of {len(findings)} batches match the reference on {where}, jax {jax.__version__}"
    )
    if skips:
        print(f"{len(skips)} skipped by {skips[0].backend}, which is not checked on them")
    return int(passed < len(findings))


def _compile(args: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(args).items() if value is not None}
    heads: dict[str, Any] = _LLAMA_3_8B
    if model := given.pop("model", None):
        config = read_config(model)
        heads = {name: getattr(config, name) for name in heads}
    del given["run"]
    if (devices := given.pop("tensor_parallel", None)) is not None:
        given |= _heads_per_device(heads | given, devices)
    report = compile_report(**heads | given)
    print(report)
    return int(not report.compiles or bool(report.copies_cache))


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, with 1 for a fault that it found, or with 2 and one line for any error."""
    args = _parser().parse_args(argv)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        print(f"{_PROGRAM}: {' '.join(str(error).split()) or repr(error)}", file=sys.stderr)
        return 2
