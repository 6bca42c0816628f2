"""Finds a function's `with` blocks in its bytecode, to tell who is inside a lock's block."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

Names = tuple[object, ...]
"""The names in a `with` statement, such as `("self", "lock")`. Equal names mean the same lock."""

_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


class Blocks(NamedTuple):
    """Both are keyed by line. The lines from `x.acquire()` to `x.release()` are a block too.

    Attributes:
        entered: The block that the line enters, or the object that it acquires.
        around: The blocks that the line is inside.
    """

    entered: dict[int, Names]
    around: dict[int, set[Names]]


def blocks_of(code: CodeType) -> Blocks:
    bytecode = dis.Bytecode(code)
    names = _names_by_line(bytecode)
    blocks = Blocks({}, {})
    for first_line, entered, lines in (*_acquired(names), *_with_blocks(bytecode, names)):
        blocks.entered[first_line] = entered
        for line in lines:
            blocks.around.setdefault(line, set()).add(entered)
    return blocks


def _line_of(instruction: dis.Instruction) -> int:
    return getattr(instruction.positions, "lineno", None) or 0


def _names_by_line(bytecode: dis.Bytecode) -> dict[int, Names]:
    names: defaultdict[int, dict[object, None]] = defaultdict(dict)  # In order, and each once.
    for instruction in bytecode:
        if instruction.opname.startswith(_NAME_LOADS):
            loaded = instruction.argval  # From Python 3.13, one instruction may load two.
            pair = loaded if isinstance(loaded, tuple) else [loaded]
            names[_line_of(instruction)].update(dict.fromkeys(pair))
    return {line: tuple(each) for line, each in names.items()}


def _with_blocks(
    bytecode: dis.Bytecode, names: dict[int, Names]
) -> Iterator[tuple[int, Names, set[int]]]:
    """A block has no end in bytecode, but its code is that whose exceptions reach its handler."""
    entries = bytecode.exception_entries  # type: ignore[attr-defined]
    handlers = {at: each.target for each in entries for at in range(each.start, each.end, 2)}
    lines_by_handler: defaultdict[int, set[int]] = defaultdict(set)
    first_lines = {}  # By the offset of the block's handler.
    for instruction in bytecode:
        offset, line = instruction.offset, _line_of(instruction)
        if instruction.opname == "WITH_EXCEPT_START":  # The second instruction of the handler.
            first_lines[offset - 2] = line
        for _ in entries:  # Each step leads to the next handler outward.
            if (offset := handlers.get(offset, -1)) < 0:
                break
            lines_by_handler[offset].add(line)
    for handler, line in first_lines.items():
        yield line, names.get(line, (line,)), lines_by_handler[handler]  # `with (` has no names.


def _acquired(names: dict[int, Names]) -> Iterator[tuple[int, Names, set[int]]]:
    """Pair each `x.acquire()` with the last `x.release()`, if one follows it."""
    released = {
        on[: on.index("release")]: line for line, on in sorted(names.items()) if "release" in on[1:]
    }
    for line, on in names.items():
        if "acquire" in on:
            # Other names may come first, as in `asyncio.wait_for(lock.acquire(), 1)`.
            before = on[: on.index("acquire")]
            lock = next((each for each in released if before[-len(each) :] == each), before)
            yield line, lock, set(range(line + 1, released.get(lock, line)))
