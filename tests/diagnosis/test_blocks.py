"""Bytecode differs between Pythons, and CI runs this on each."""

from stepwatch._diagnosis.blocks import blocks_of


async def example(self, lock, other):
    print("outside")
    async with self.slots:
        try:
            print("slots")
        except OSError:
            return print("slots")
        with lock as held:
            for _ in held:
                print("both")
        print("slots")
    other.lock.acquire()
    return print("outside")


def test_each_line_is_inside_the_blocks_that_enclose_it():
    blocks, first = blocks_of(example.__code__), example.__code__.co_firstlineno
    slots, lock = ("self", "slots"), ("lock",)
    assert blocks.entered == {first + 2: slots, first + 7: lock, first + 11: ("other", "lock")}
    expected = {1: None, 4: {slots}, 6: {slots}, 9: {slots, lock}, 10: {slots}, 11: None, 12: None}
    assert {line: blocks.around.get(first + line) for line in expected} == expected


async def explicit(lock, asyncio):
    slot = await asyncio.wait_for(lock.acquire(), 1)
    try:
        print("inside")
    finally:
        lock.release(slot)
    print("outside")


def test_the_lines_from_acquire_to_release_are_a_block():
    blocks, first = blocks_of(explicit.__code__), explicit.__code__.co_firstlineno
    assert blocks.entered == {first + 1: ("lock",)}
    assert [blocks.around.get(first + line) for line in (3, 6)] == [{("lock",)}, None]
