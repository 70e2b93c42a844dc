"""What `import jax_paged_attn` adds to importing jax and flax, in new processes."""

import statistics
import subprocess
import sys

_PROGRAM = """
import time
began = time.perf_counter()
import jax, flax.nnx
between = time.perf_counter()
import jax_paged_attn
print(between - began, time.perf_counter() - between)
"""


def main() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", _PROGRAM]).split() for _ in range(7)]
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print("| jax and `flax.nnx` | `jax_paged_attn`, after them |\n|---|---|")
    print(f"| {theirs:.2f} s | {ours:.2f} s |")


if __name__ == "__main__":
    main()
