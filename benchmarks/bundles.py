"""The TPU compiler's instruction schedule, read from its dumps as a tree of loops.

A VLIW bundle is the instructions that a core issues together. The dump is the one after register
allocation, since a later one drops the empty bundles that stand for stalls. The format is
undocumented, so anything unexpected raises.
"""

import dataclasses
import os
import re
from pathlib import Path
from typing import Any

from jax_paged_attn.diagnostics import chips

_FOLDER = "BUNDLE_DUMPS"
_PASS = "packed-bundles-post-ra"


@dataclasses.dataclass
class Loop:
    """The bundles of one iteration, with every branch taken and no wait for a DMA."""

    start: int
    stop: int
    inner: list["Loop"] = dataclasses.field(default_factory=list)

    @property
    def own(self) -> int:
        """The bundles outside its inner loops."""
        return self.stop - self.start - sum(loop.stop - loop.start for loop in self.inner)

    def children(self, count: int) -> list["Loop"]:
        if len(self.inner) != count:
            raise ValueError(f"expected {count} inner loops, but the schedule has {self.inner}")
        return self.inner

    def adopt(self, loop: "Loop") -> None:
        if self.inner and loop.start < self.inner[-1].stop:
            self.inner[-1].adopt(loop)
        else:
            self.inner.append(loop)


def dump_settings(folder: str) -> dict[str, str]:
    """The environment of a process that calls `schedule`. libtpu reads it once."""
    flags = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
    return {
        _FOLDER: folder,
        "LIBTPU_INIT_ARGS": f"{flags} --xla_jf_dump_llo_pass_label_regex={_PASS}",
    }


def parse(dump: str, delay_slots: int) -> Loop:
    """Finds a dump's loops. Each ends at a backward branch, after that branch's delay slots."""
    bundles = re.split(r"^ *(?:0x[0-9a-f]+|0) +(?:[A-Z]{2})? *: *>* *\{", dump, flags=re.M)[1:]
    if not bundles:
        raise ValueError("the dump has no bundles")
    ends = {
        int(target): at + 1 + delay_slots
        for at, bundle in enumerate(bundles)
        for target in re.findall(r"sbr\.rel[^;]*?target bundleno = (\d+)", bundle)
        if int(target) <= at
    }
    whole = Loop(0, len(bundles))
    for start, stop in sorted(ends.items()):
        whole.adopt(Loop(start, stop))
    return whole


def schedule(chip: str, jitted: Any, *args: Any) -> dict[str, Loop]:
    """Every operation of the compiled program, kernel or not, by its name in the HLO."""
    folder = Path(os.environ[_FOLDER])
    for stale in folder.iterdir():
        stale.unlink()
    hlo = chips.compile_for(chip, jitted, *args).as_text()
    found = {}
    for path in folder.iterdir():
        name = re.fullmatch(rf"\d+-(.+)-\d+-{_PASS}\.txt", path.name)
        if name and f"%{name[1]} = " in hlo:
            found[name[1]] = parse(path.read_text(), delay_slots=6 if chip == "tpu7x" else 4)
    if not found:
        raise RuntimeError("libtpu dumped no schedule")
    return found
