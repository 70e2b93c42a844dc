"""From an opcode to the function that executes it."""

import functools
import re

_TABLE = []


def instruction(pattern):
    """Registers a function for whole opcodes, so that an unknown modifier is refused too.

    In `pattern` a dot is a dot, and `<name:...>` is passed as the keyword `name`. A function that
    may have to wait is a generator, and yields as `Warpgroup.run` does.
    """
    regex = re.compile(re.sub(r"<(\w+):([^>]*)>", r"(?P<\1>\2)", pattern).replace(".", r"\."))

    def register(function):
        _TABLE.append((regex, function))
        return function

    return register


@functools.cache
def decode(opcode):
    for regex, function in _TABLE:
        if found := regex.fullmatch(opcode):
            return functools.partial(function, **found.groupdict())
    raise NotImplementedError(f"the emulator does not know the instruction {opcode}")
