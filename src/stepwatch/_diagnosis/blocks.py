"""Finds a function's `with` blocks in its bytecode, to tell who is inside a lock's block."""

import dis
from collections import defaultdict
from types import CodeType
from typing import NamedTuple

Names = tuple[object, ...]
"""The names in a `with` statement, such as `("self", "lock")`. Equal names mean the same lock."""

_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Blocks(NamedTuple):
    """All three are keyed by line.

    Attributes:
        entered: The block that the line enters.
        around: The blocks that the line is inside.
        acquired: The object whose `acquire` method the line calls.
    """

    entered: dict[int, Names]
    around: dict[int, set[Names]]
    acquired: dict[int, Names]


def blocks_of(code: CodeType) -> Blocks:
    """A block has no end in bytecode, but its code is that whose exceptions reach its handler."""
    bytecode = dis.Bytecode(code)
    lines: dict[int, int] = {}  # by offset
    names: defaultdict[int, Names] = defaultdict(tuple)  # by line
    with_lines: dict[int, int] = {}  # by the offset of the block's handler
    for instruction in bytecode:
        line = lines[instruction.offset] = getattr(instruction.positions, "lineno", None) or 0
        if instruction.opname.startswith(_NAME_LOADS) and instruction.argval not in names[line]:
            names[line] += (instruction.argval,)
        elif instruction.opname == "WITH_EXCEPT_START":  # The second instruction of the handler.
            with_lines[instruction.offset - 2] = line

    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = {at: each.target for each in entries for at in range(each.start, each.end, 2)}
    around: defaultdict[int, set[Names]] = defaultdict(set)
    for offset, line in lines.items():
        for _ in entries:  # Each step leads to the next handler outward.
            if (offset := handlers.get(offset, -1)) in with_lines:
                around[line].add(names[with_lines[offset]])
    return Blocks(
        entered={line: names[line] for line in with_lines.values()},
        around=dict(around),
        acquired={at: on[: on.index("acquire")] for at, on in names.items() if "acquire" in on},
    )
