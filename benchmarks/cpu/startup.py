"""SmolLM2-135M's start, with an empty compilation cache and then with a filled one."""

import multiprocessing
import tempfile

import jax_paged_attn as jpa
from benchmarks.cpu.clock import timed
from benchmarks.cpu.generation import MODEL


def start(name: str, cache_dir: str) -> None:
    load, llm = timed(lambda: jpa.LLM(MODEL, "float32", compilation_cache_dir=cache_dir))
    warmup, _ = timed(llm.engine.warmup)
    print(
        f"| {name} | {llm.engine.num_pages} | {load.wall:.0f} s | {warmup.wall:.0f} s |", flush=True
    )


def main() -> None:
    print("| Start | Pages | `LLM(...)` | `warmup()` |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as cache_dir:
        for name in "First", "Second":
            process = multiprocessing.get_context("spawn").Process(
                target=start, args=(name, cache_dir)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
