"""What each lane computes by itself."""

import numpy as np

from tests.emulator.instructions.table import instruction
from tests.emulator.registers import BYTES, DTYPES, LANES

INTEGER = "[su](?:8|16|32|64)"
BITS = "b(?:8|16|32|64)"
FLOAT = "(?:f32|f16|bf16)"
FLOATS = f"{FLOAT}(?:x2)?"

_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}
_UNARY = {
    "abs": np.abs,
    "neg": np.negative,
    "not": np.invert,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction(f"mov.<type:pred|{BITS}|{INTEGER}|f32>")
def move(group, result, source, *, type):
    """Braces on either side split a register, or join several, low bits first."""
    if isinstance(result, tuple):
        parts = np.ascontiguousarray(group.read(source, type))
        parts = parts.view(f"u{BYTES[type] // len(result)}").reshape(LANES, -1)
        for name, part in zip(result, parts.T, strict=True):
            group.write(name, part.copy())
    elif isinstance(source, tuple):
        parts = [group.read(name, f"b{8 * BYTES[type] // len(source)}") for name in source]
        group.write(result, np.stack(parts, axis=1).ravel())
    else:
        group.write(result, group.read(source, type))


@instruction(f"<operation:add|sub|mul>(.rn)?.<type:{FLOATS}>")
@instruction("<operation:div>.(full|rn).<type:f32>")
@instruction("<operation:copysign>.<type:f32>")
@instruction(f"<operation:add|sub>.<type:{INTEGER}>")
@instruction(f"<operation:and|or|xor>.<type:pred|{BITS}>")
def binary(group, result, a, b, *, operation, type):
    group.write(result, _BINARY[operation](group.read(a, type), group.read(b, type)))


@instruction(f"<operation:abs|neg>.<type:{INTEGER}|{FLOATS}>")
@instruction(f"<operation:not>.<type:pred|{BITS}>")
@instruction("<operation:ex2|lg2|rcp|sqrt|rsqrt|tanh>.(approx|rn).<type:f32>")
def unary(group, result, a, *, operation, type):
    group.write(result, _UNARY[operation](group.read(a, type)))


@instruction("<operation:ex2|lg2|rcp|sqrt|rsqrt>.approx.ftz.f32")
def unary_without_subnormals(group, result, a, *, operation):
    def flushed(x):
        return np.where(abs(x) < np.finfo(np.float32).smallest_normal, 0 * x, x)

    group.write(result, flushed(_UNARY[operation](flushed(group.read(a, "f32")))))


@instruction(f"<operation:min|max><keeps_nan:.NaN>?.<type:{INTEGER}|{FLOATS}>")
def extreme(group, result, *operands, operation, keeps_nan, type):
    pick = getattr(np, f"{operation}imum" if keeps_nan else f"f{operation}")
    value = group.read(operands[0], type)
    for name in operands[1:]:
        value = pick(value, group.read(name, type))
    group.write(result, value)


@instruction("<operation:min|max>.relu.s32")
def extreme_or_zero(group, result, a, b, *, operation):
    value = getattr(np, f"{operation}imum")(group.read(a, "s32"), group.read(b, "s32"))
    group.write(result, np.maximum(value, 0))


@instruction(f"fma.rn.<type:{FLOATS}>")
def fused_multiply_add(group, result, *operands, type):
    a, b, c = (group.read(name, type).astype(np.float64) for name in operands)
    group.write(result, (a * b + c).astype(DTYPES[type]))


@instruction("(mul|mad).<part:lo|hi|wide>.<type:[su](?:16|32)>")
@instruction("(mul|mad).<part:lo>.<type:[su]64>")
def multiply_integers(group, result, a, b, addend="0", *, part, type):
    bits = 8 * BYTES[type]
    wide = type if part == "lo" else f"{type[0]}{2 * bits}"
    product = group.read(a, type).astype(DTYPES[wide]) * group.read(b, type)
    if part == "hi":
        product, wide = (product >> bits).astype(DTYPES[type]), type
    group.write(result, product + group.read(addend, wide))


@instruction("mul.hi.<type:[su]64>")
def high_half_of_128_bits(group, result, a, b, *, type):
    a, b = (group.read(name, type).astype(object) for name in (a, b))
    group.write(result, (a * b >> 64).astype(DTYPES[type]))


@instruction(f"<operation:div|rem>.<type:{INTEGER}>")
def divide_integers(group, result, a, b, *, operation, type):
    """Rounds towards zero."""
    x, y = group.read(a, type), group.read(b, type)
    remainder = np.fmod(x, y)
    group.write(result, remainder if operation == "rem" else (x - remainder) // y)


@instruction(f"sh<direction:l|r>.<type:{BITS}|{INTEGER}>")
def shift(group, result, a, by, *, direction, type):
    value = group.read(a, type)
    count = np.minimum(group.read(by, "u32"), 64).astype(value.dtype)
    group.write(result, value << count if direction == "l" else value >> count)


@instruction("bfe.<type:[su](?:32|64)>")
def extract_bits(group, result, a, position, length, *, type):
    bits, start, count = 8 * BYTES[type], group.uniform(position), group.uniform(length)
    group.write(result, group.read(a, type) << (bits - start - count) >> (bits - count))


@instruction("prmt.b32")
def permute_bytes(group, result, low, high, selectors):
    """Each of four nibbles picks a byte, or with its top bit that byte's sign."""
    choices = np.stack([group.read(low, "b32"), group.read(high, "b32")], axis=1).view(np.int8)
    nibbles = group.read(selectors, "b32")[:, None] >> np.arange(0, 16, 4)
    picked = np.take_along_axis(choices, nibbles & 7, axis=1)
    group.write(result, np.where(nibbles & 8, picked >> 7, picked).ravel())


@instruction(f"selp.<type:{BITS}|{INTEGER}|f32>")
def select(group, result, a, b, predicate, *, type):
    chosen = np.where(group.read(predicate, "pred"), group.read(a, type), group.read(b, type))
    group.write(result, chosen)


@instruction(
    "setp.<test:eq|ne|lt|le|gt|ge|nan|num><or_nan:u>?(.<joined:and|or|xor>)?"
    f".<type:{BITS}|{INTEGER}|{FLOAT}>"
)
def compare(group, result, a, b, other=None, *, test, or_nan, joined, type):
    x, y = group.read(a, type), group.read(b, type)
    has_nan = (x != x) | (y != y)
    if test in _COMPARISONS:
        holds = np.where(has_nan, bool(or_nan), _COMPARISONS[test](x, y))
    else:
        holds = has_nan if test == "nan" else ~has_nan
    group.write(result, _BINARY[joined](holds, group.read(other, "pred")) if joined else holds)


@instruction(f"cvt.<to:{INTEGER}>.<source:{INTEGER}>")
@instruction(f"cvt(.rn)?.<to:{FLOAT}>.<source:{INTEGER}|{FLOAT}>")
@instruction("cvt.rn.<to:f16x2|bf16x2>.<source:e4m3x2|e5m2x2>")
def convert(group, result, a, *, to, source):
    value = group.read(a, source)
    if "f" in to:  # The narrow floats do not all convert to each other.
        value = value.astype(np.float32)
    group.write(result, value.astype(DTYPES[to]))


@instruction("cvt.rn.<to:f16x2|bf16x2>.f32")
def convert_pair(group, result, high, low, *, to):
    pair = np.stack([group.read(low, "f32"), group.read(high, "f32")], axis=1)
    group.write(result, pair.ravel().astype(DTYPES[to]))


@instruction("cvt.<rounding:rni|rzi|rmi|rpi>.<to:f32|[su](?:8|16|32)>.f32")
def round_to_integer(group, result, a, *, rounding, to):
    value = _ROUNDINGS[rounding](group.read(a, "f32").astype(np.float64))
    if to != "f32":
        limits = np.iinfo(DTYPES[to])
        value = np.nan_to_num(value).clip(limits.min, limits.max)
    group.write(result, value.astype(DTYPES[to]))
