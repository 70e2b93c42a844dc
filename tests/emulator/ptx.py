"""A kernel's PTX as a list of instructions."""

import re
from pathlib import Path
from typing import NamedTuple

_TOKEN = re.compile(
    r"""\s*(?:
        \.loc \s+ (?P<file>\d+) \s+ (?P<line>\d+) [^\n]*
        | (?P<label>[$\w]+) :(?!:)
        | (?P<brace>[{}])
        | (?P<statement>[^;]+) ;
    )""",
    re.X,
)
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_NAME = re.compile(r"[^,\s{}\[\]]+")


class Address(NamedTuple):
    """`[base+offset]`, or for a TMA descriptor `[base, {coordinates}]`."""

    base: str
    offset: int
    coordinates: tuple[str, ...]


class Instruction(NamedTuple):
    opcode: str
    operands: tuple  # Each is a name or a literal, a tuple of those, an `Address`, or a target.
    guard: str | None  # A predicate, which "!" negates.
    source: str  # The line of Python that it came from.


class Program(NamedTuple):
    instructions: list[Instruction]
    register_bytes: dict[str, int]  # By name, without a register's number.


def parse(text):
    """A branch's operand becomes the index of its target."""
    files = {n: Path(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)}
    body = text[text.index("\n{", text.index(".entry")) : text.index("$L__func_end")]
    instructions, register_bytes, branches = [], {}, []
    scopes, source = [], "an unknown line"  # Inline assembly repeats its labels, inside braces.
    for token in _TOKEN.finditer(re.sub(r"//.*", "", body)):
        if token["line"]:
            source = f"{files[token['file']]}:{token['line']}"
        elif token["brace"]:
            scopes = [*scopes, {}] if token["brace"] == "{" else scopes[:-1]
        elif token["label"]:
            scopes[-1][token["label"]] = len(instructions)
        elif token["statement"].startswith("."):
            register_bytes |= _declared_registers(token["statement"])
        else:
            guard, opcode, operands = _STATEMENT.fullmatch(token["statement"]).groups()
            if opcode.startswith("bra"):
                branches.append((len(instructions), scopes))
            parsed = tuple(map(_operand, _OPERAND.findall(operands)))
            instructions.append(Instruction(opcode, parsed, guard, source))
    for index, enclosing in branches:
        (label,) = instructions[index].operands
        target = next(scope[label] for scope in reversed(enclosing) if label in scope)
        instructions[index] = instructions[index]._replace(operands=(target,))
    return Program(instructions, register_bytes)


def _declared_registers(directive):
    if directive.startswith((".pragma", ".shared")):
        return {}
    if not (declared := re.fullmatch(r"\.reg\s+\.(?:pred|[a-z]+(\d+))\s+(.+)", directive)):
        raise NotImplementedError(f"the emulator does not know the directive {directive}")
    names = re.findall(r"[%A-Za-z_]+", declared[2])
    return dict.fromkeys(names, int(declared[1] or 8) // 8)


def _operand(text):
    if text.startswith("{"):
        return tuple(_NAME.findall(text))
    if text.startswith("["):
        first, *coordinates = _NAME.findall(text)
        base, _, offset = first.partition("+")
        return Address(base, int(offset or 0), tuple(coordinates))
    return text
