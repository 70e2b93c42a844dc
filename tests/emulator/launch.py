"""What a kernel's host code asks of CUDA, found by running its straight-line LLVM IR."""

import math
import re
from typing import NamedTuple

from tests.emulator.fault import require
from tests.emulator.memory import buffer_address

_ARGUMENT = re.compile(r"(?:\{[^}]*\}|\[[^\]]*\]|[^,])+")
_TYPE_BYTES = {"i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "ptr": 8}
_ELEMENT_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}  # By Mosaic's code.
_FRAME_BYTES = 1 << 16  # For each `alloca`.


class TensorMap(NamedTuple):
    """A TMA descriptor. The innermost axis is last, and is counted in bytes."""

    base: int
    element_bytes: int
    shape: list[int]
    strides: list[int]
    box: list[int]
    swizzle: int  # 16 means none.


class Launch(NamedTuple):
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    parameters: list[int]  # Addresses, of a buffer or of the TMA descriptors.
    tensor_maps: dict[int, TensorMap]  # By address.


def read_launch(llvm):
    """The kernel's `i`th operand is at `buffer_address(i)`."""
    signature, *lines = llvm[llvm.index("\ndefine ") + 1 :].partition("\n}")[0].splitlines()
    host = _Host(arguments=re.findall(r"%\d+", signature))
    for line in lines:
        result, _, operation = line.strip().rpartition(" = ")
        opcode, _, rest = operation.partition(" ")
        if opcode == "call":
            function, arguments = re.search(r"@(\w+)\((.*)\)", rest).groups()
            values = [host.value(x) for x in _ARGUMENT.findall(arguments)]
            if function != "mosaic_gpu_init_tma_desc":
                return host.launch(function, *values)
            host.describe_tensor(*values)
        else:
            operands = _ARGUMENT.findall(re.sub(r"^(inbounds |nuw |nsw )+", "", rest))
            host.values[result] = host.evaluate(opcode, *(x.strip() for x in operands))
    raise NotImplementedError("the host code launches no kernel")


class _Host:
    """Memory holds one whole value at an address. A struct is a dict, by the path of a field."""

    def __init__(self, arguments):
        self.values = dict.fromkeys(arguments, 0)  # The last one points to the buffers.
        self.memory = {8 * i: buffer_address(i) for i in range(_FRAME_BYTES // 8)}
        self.top = 0
        self.tensor_maps = {}

    def value(self, operand):
        name = operand.split()[-1]
        if name in ("undef", "poison"):
            return {}
        return self.values[name] if name.startswith("%") else int(name)

    def array(self, address, count, itemsize=8):
        return [self.memory[address + itemsize * i] for i in range(count)]

    def evaluate(self, opcode, *operands):
        match opcode, operands:
            case "alloca", _:
                self.top += _FRAME_BYTES
                return self.top
            case "load", (kind, address, _):  # An array stands for itself, by its address.
                return self.value(address) if "[" in kind else self.memory[self.value(address)]
            case "store", (value, address, _):
                self.memory[self.value(address)] = self.value(value)
                return None
            case "getelementptr", (kind, base, *_, index):  # A struct's fields are pointers.
                stride = 8 if kind.startswith("{") else _TYPE_BYTES[kind]
                return self.value(base) + stride * self.value(index)
            case "insertvalue", (struct, value, *path):
                return self.value(struct) | {tuple(path): self.value(value)}
            case "extractvalue", (struct, *path):
                return self.value(struct)[tuple(path)]
            case "ptrtoint" | "inttoptr", (cast,):
                return self.value(cast.partition(" to ")[0])
            case "add", _:
                return sum(map(self.value, operands))
            case "mul", _:
                return math.prod(map(self.value, operands))
        raise NotImplementedError(f"the emulator does not know the host's {opcode} {operands}")

    def describe_tensor(self, address, base, element, rank, shape, strides, swizzle, box):
        """With the limits of `cuTensorMapEncodeTiled`."""
        size = _ELEMENT_BYTES[element]
        shape, strides, box = (self.array(x, rank) for x in (shape, strides, box))
        require(rank <= 5 and max(shape) <= 2**32 and max(box) <= 256, "a TMA tensor is too large")
        require(strides[-1] == 1, "a TMA tensor's rows are not contiguous")
        strides = [size * x for x in strides[:-1]]
        shape, box = ([*x[:-1], size * x[-1]] for x in (shape, box))
        require(address % 64 == 0, "misaligned TMA descriptor")
        require(all(x % 16 == 0 for x in (base, *strides, box[-1])), "misaligned TMA tensor")
        require(swizzle == 16 or box[-1] <= swizzle, "a TMA box is wider than its swizzle")
        self.tensor_maps[address] = TensorMap(base, size, shape, [*strides, 1], box, swizzle)

    def launch(self, function, _, *arguments):
        grid, cluster, block = arguments[:3], arguments[3:6], arguments[6:9]
        if math.prod(cluster) > 1 or block[1:] != (1, 1) or block[0] % 128:
            raise NotImplementedError(f"the emulator takes no cluster {cluster} or block {block}")
        require(max(grid[1:]) < 2**16 and block[0] <= 1024, f"CUDA cannot launch {grid} x {block}")
        match function, arguments[9:]:
            case "mosaic_gpu_launch_kernel", (shared_bytes, _, _, pointers):  # Before jax 0.12.
                count = next(i for i in range(4096) if pointers + 8 * i not in self.memory)
                parameters = [self.memory[x] for x in self.array(pointers, count)]
            case "mosaic_gpu_build_kernel_spec", (shared_bytes, _, count, pointers, sizes):
                pairs = zip(self.array(pointers, count), self.array(sizes, count, 4), strict=True)
                parameters = [x if is_array else self.memory[x] for x, is_array in pairs]
            case _:
                raise NotImplementedError(f"the emulator does not know {function}{arguments}")
        return Launch(grid, block[0], shared_bytes, parameters, self.tensor_maps)
