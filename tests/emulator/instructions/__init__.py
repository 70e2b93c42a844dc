"""The instruction set. A function takes the warpgroup, the operands, and the opcode's modifiers."""

from tests.emulator.instructions import arithmetic, barriers, control, copies, matmuls, transfers
from tests.emulator.instructions.table import decode

__all__ = ["arithmetic", "barriers", "control", "copies", "decode", "matmuls", "transfers"]
