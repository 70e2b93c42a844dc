"""A warpgroup's registers: an array of 128 lanes for each."""

import functools

import ml_dtypes
import numpy as np

from tests.emulator.fault import Fault, require

LANES = 128
_SCALARS = {
    "pred": np.bool_,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    **{
        f"{kind}{bits}": f"{prefix}int{bits}"
        for kind, prefix in (("b", "u"), ("u", "u"), ("s", ""))
        for bits in (8, 16, 32, 64)
    },
}
# A pair such as f16x2 is read as 256 values, each lane's two side by side.
DTYPES = {name + x2: np.dtype(x) for name, x in _SCALARS.items() for x2 in ("", "x2")}
BYTES = {name: dtype.itemsize * (1 + name.endswith("x2")) for name, dtype in DTYPES.items()}
_BITS = {size: DTYPES[f"b{8 * size}"] for size in (1, 2, 4, 8)}


@functools.cache
def _literal(text, type):
    if type == "pred":
        return np.full(LANES, int(text) != 0)
    bits = int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)
    return np.full(LANES, bits % 256 ** BYTES[type], _BITS[BYTES[type]]).view(DTYPES[type])


class Registers:
    def __init__(self, register_bytes, preset):
        """`preset` has the special registers, and the addresses of symbols."""
        self._bytes, self._values = register_bytes, dict(preset)
        # What wgmma has borrowed, with the commit group whose wait returns it.
        self._accumulators, self._operands = {}, {}
        self._unfenced = set()  # Open to other instructions since the last wgmma.fence.

    def read(self, name, type):
        """A register or a literal. A register may be wider than `type`."""
        if (value := self._values.get(name)) is None:
            return self._read_other(name, type)
        if value.itemsize != BYTES[type]:
            value = value.astype(_BITS[BYTES[type]])
        return value.view(DTYPES[type])

    def _read_other(self, name, type):
        if name in self._accumulators:
            raise Fault(f"the accumulator {name} is read before the wait for its wgmma")
        if name.startswith("!"):
            return ~self.read(name[1:], type)
        if name[0] in "-0123456789":
            return _literal(name, type)
        self._size(name)
        return _literal("-1", type)  # LLVM does read registers that nothing has written.

    def _size(self, name):
        if (size := self._bytes.get(name.rstrip("0123456789"))) is None:
            raise NotImplementedError(f"the emulator does not know the operand {name}")
        return size

    def write(self, name, value, lanes=None):
        """`lanes` is a mask, or None for all. A signed value is extended by its sign."""
        if name in self._accumulators or name in self._operands:
            raise Fault(f"{name} is overwritten before the wait for the wgmma that uses it")
        size = self._size(name)
        if value.nbytes != size * LANES:
            bits = value if value.dtype.kind == "i" else value.view(_BITS[value.itemsize])
            value = bits.astype(_BITS[size])
        value = value.view(_BITS[size])
        if lanes is not None:
            value = np.where(lanes, value, self.read(name, f"b{8 * size}"))
        self._values[name] = value
        self._unfenced.add(name)

    def fence_wgmma(self):
        self._unfenced.clear()

    def lend_to_wgmma(self, accumulators, product, operands, group):
        """Adds `product` to the accumulators. Only a wgmma may touch them until `take_back`."""
        fenced = self._unfenced.isdisjoint((*accumulators, *operands))
        require(fenced, "no wgmma.fence stands between a register's other uses and its wgmma")
        for name, term in zip(accumulators, product, strict=True):
            old, _ = self._accumulators.get(name) or (self.read(name, "f32"), None)
            self._accumulators[name] = old + term, group
            self._values.pop(name, None)
        self._operands |= dict.fromkeys(operands, group)

    def take_back(self, complete):
        """From the commit groups up to `complete`."""
        for name, (value, group) in list(self._accumulators.items()):
            if group <= complete:
                self._values[name] = value.view(np.uint32)
                self._unfenced.add(name)  # Reading it, too, needs a fence before the next wgmma.
                del self._accumulators[name]
        self._operands = {name: n for name, n in self._operands.items() if n > complete}
