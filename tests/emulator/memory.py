"""Global and shared memory. An access is an array of addresses, with `size` bytes at each."""

import numpy as np

from tests.emulator.fault import Fault, require
from tests.emulator.ordering import GENERIC

POISON = 0xFF  # What nothing has written yet: NaN in every float format.
SHARED_BASE = 1024  # Where a thread block's dynamic shared memory starts.
SHARED_WINDOW = 1 << 60  # Where shared memory lies among generic addresses.
_BUFFER_BITS = 44  # Buffers lie far apart, so that no stray address lands in a neighbour.
_WORD = 4  # Races are tracked for this many bytes together.


def buffer_address(index):
    return (index + 1) << _BUFFER_BITS


def swizzled(addresses, swizzle):
    """Each 128-byte line permutes its 16-byte pieces by its own number."""
    return addresses ^ (((addresses >> 7) & (swizzle // 16 - 1)) << 4)


def _pieces(data, size):
    """A view of `data` with a row for each aligned run of `size` bytes."""
    return data[: len(data) // size * size].reshape(-1, size)


def _index(offsets, size, length, what):
    require(not (offsets % size).any(), f"misaligned access of {size} bytes to {what}")
    if offsets.min() < 0 or offsets.max() + size > length:
        raise Fault(f"out of bounds: bytes {offsets.min()} to {offsets.max()} of {what} ({length})")
    return offsets // size


class GlobalMemory:
    """The kernel's inputs and then its outputs.

    Once a warp has stored a byte, no other may touch it. That is stricter than PTX within a thread
    block, but the kernels pass nothing to each other through global memory.
    """

    def __init__(self, inputs, output_sizes, aliases=()):
        """`aliases` pairs an output's index with that of the input that it updates in place."""
        self.outputs = [np.full(size, POISON, np.uint8) for size in output_sizes]
        self._buffers = [x.reshape(-1).view(np.uint8) for x in inputs] + self.outputs
        self._writers = [None] * len(inputs) + [np.full(n, -1, np.int32) for n in output_sizes]
        for output, operand in aliases:
            self.outputs[output][:] = self._buffers[operand]
            self._buffers[operand] = self.outputs[output]
            self._writers[operand] = self._writers[len(inputs) + output]

    def load(self, addresses, size, group):
        """`addresses` has an entry, or a row, for each of `group`'s active lanes."""
        buffer, index = self._locate(addresses, size)
        if self._writers[buffer] is not None:
            self._check_alone(buffer, index, size, group)
        return _pieces(self._buffers[buffer], size)[index]

    def store(self, addresses, values, group):
        size = values.shape[-1]
        buffer, index = self._locate(addresses, size)
        require(self._writers[buffer] is not None, f"a store to operand {buffer}, an input")
        warps = self._check_alone(buffer, index, size, group)
        _pieces(self._writers[buffer], size)[index] = warps
        self._check_alone(buffer, index, size, group)  # Two warps may have met in this very store.
        _pieces(self._buffers[buffer], size)[index] = values

    def _locate(self, addresses, size):
        buffer = round(int(addresses.flat[0]) / buffer_address(0)) - 1
        require(0 <= buffer < len(self._buffers), "out of bounds: an address in no operand")
        offsets, length = addresses - buffer_address(buffer), len(self._buffers[buffer])
        return buffer, _index(offsets, size, length, f"operand {buffer}")

    def _check_alone(self, buffer, index, size, group):
        """Returns the warp behind each piece."""
        writers = _pieces(self._writers[buffer], size)[index]
        warps = group.grid_warps.reshape(-1, *[1] * index.ndim)
        alone = ((writers < 0) | (writers == warps)).all()
        require(alone, f"race: another warp or thread block stores these bytes of operand {buffer}")
        return warps


class SharedMemory:
    """Each word remembers its last write, and each agent's last read."""

    def __init__(self, size, ordering):
        self._ordering, self._data = ordering, np.full(size, POISON, np.uint8)
        words = -(-size // _WORD)
        self._writer, self._written_at = np.zeros((2, words), np.int32)
        self._read_at = np.zeros((words, ordering.readers), np.int32)

    def load(self, addresses, size, access):
        index, words = self._locate(addresses, size)
        self._check_after(self._writer[words], self._written_at[words], access, "a read", "write")
        self._read_at[words, access.agents[:, None]] = access.times[:, None]
        return _pieces(self._data, size)[index]

    def store(self, addresses, values, access):
        size = values.shape[-1]
        index, words = self._locate(addresses, size)
        self._check_after(self._writer[words], self._written_at[words], access, "a write", "write")
        readers = np.arange(self._ordering.readers)
        self._check_after(readers, self._read_at[words].max(axis=1), access, "a write", "read")
        self._writer[words] = access.agents[:, None]
        self._written_at[words] = access.times[:, None]
        require(
            (self._writer[words] == access.agents[:, None]).all(),
            "race: two warps store to one word of shared memory",
        )
        _pieces(self._data, size)[index] = values

    def _locate(self, addresses, size):
        """Indices of pieces, and for each row of `addresses` the words that it touches."""
        offsets = addresses - SHARED_BASE
        index = _index(offsets, size, len(self._data), "shared memory")
        words = offsets[..., None] // _WORD + np.arange(max(size // _WORD, 1))
        return index, words.reshape(len(addresses), -1)

    def _check_after(self, agents, times, access, later, earlier):
        known, warps = self._ordering.known, access.warps[:, None]
        if not (times > known[warps, access.proxy, agents]).any():
            return
        for proxy, problem in (GENERIC, "race"), (access.proxy, "no proxy fence"):
            for row, column in np.argwhere(times > known[warps, proxy, agents]):
                name, other = self._ordering.name, np.broadcast_to(agents, times.shape)[row, column]
                raise Fault(
                    f"{problem}: {later} of shared memory by {name(access.agents[row])} "
                    f"is not ordered after a {earlier} by {name(other)}"
                )
