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
    assert blocks.entered == {first + 2: slots, first + 7: lock}
    assert blocks.acquired == {first + 11: ("other", "lock")}
    expected = {1: None, 4: {slots}, 6: {slots}, 9: {slots, lock}, 10: {slots}, 11: None, 12: None}
    assert {line: blocks.around.get(first + line) for line in expected} == expected
