"""STEPWATCH_STEPS, which is `--step`: timing code by its name, with no edit to it."""

import inspect
import json
import re
import sys

import pytest

from support import ROOT, call, eventually

pytestmark = pytest.mark.anyio

LIBRARY = """
import functools
from json import dumps
from math import sqrt

def function(a, b=2, *, c=3):
    return a + b + c

@functools.lru_cache
def cached(a):
    return a

async def coroutine():
    return 1

def generator():
    return (yield 1)

closed = []

async def stream():
    try:
        yield (yield 1)
    except KeyError:
        yield "caught"
    finally:
        closed.append(True)

class Base:
    def forward(self):
        return 1

    def __call__(self):
        return 1

class Model(Base):
    size = 3

    def encode(self):
        return super().forward()

    @staticmethod
    def static():
        return 1

    @classmethod
    def create(cls):
        return cls.size

class Other(Base):
    def encode(self):
        return 1

class Slotted:
    __slots__ = ()

    def run(self):
        pass

model, second, slotted, later = Model(), Model(), Slotted(), None
forward = model.forward
early = {"function": function, "encode": model.encode, "partial": functools.partial(function, 1)}
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def app_that_returns(expression):
    return f"""
from starlette.responses import JSONResponse
from lib import *

async def app(scope, receive, send):
    await JSONResponse({expression})(scope, receive, send)
"""


@pytest.mark.parametrize(
    ("steps", "expression", "result", "names"),
    [
        ("lib:function", "function(1, c=4)", 7, ["function"]),
        ("main:function", "early['function'](1) + early['partial']()", 12, ["function"] * 2),
        ("lib:function, main:function lib.py:function", "function(1)", 6, ["lib.function"]),
        ("lib:cached", "cached(1) + cached(1) + cached.cache_info().hits", 3, ["cached"] * 2),
        ("lib:coroutine", "await coroutine()", 1, ["coroutine"]),
        ("lib:generator", "list(generator())", [1], ["generator"]),
        ("lib:stream", "[each async for each in stream()]", [1, None], ["stream"]),
        ("lib:Model.encode", "early['encode']() + Other().encode()", 2, ["encode"]),
        ("lib:Model.static", "Model.static() + model.static()", 2, ["static"] * 2),
        ("lib:Model.create", "Model.create() + model.create()", 6, ["create"] * 2),
        ("lib:Model.forward", "model.forward() + Other().forward()", 2, ["forward"]),
        ("lib:Model.forward", "forward() + Other().forward()", 2, ["forward"]),
        ("lib:model.forward", "forward() + second.forward()", 2, ["forward"]),
        ("lib:Model.__call__", "model() + Other()()", 2, ["Model.__call__"]),
        ("lib:model.encode", "model.encode() + second.encode()", 2, ["encode"]),
        ("lib:model", "[model(), model.size, isinstance(model, Model)]", [1, 3, True], ["model"]),
        (
            "lib:Model.encode,lib:Other.encode",
            "model.encode() + Other().encode()",
            2,
            ["Model.encode", "Other.encode"],
        ),
        ("main:sqrt", "sqrt(4)", 2, ["sqrt"]),
        ("this:work", "__import__('this').work()", 1, ["work"]),  # Python has one of this name.
        ("late:work", "__import__('late').work()", 1, ["work"]),
    ],
)
async def test_what_is_timed(auto, logged, steps, expression, result, names):
    files = {"lib": LIBRARY, "late": "def work(): return 1", "this": "def work(): return 1"}
    reply = await call(auto(app_that_returns(expression), files, STEPS=steps))
    assert json.loads(reply.body) == result
    assert [[step["name"] for step in line["steps"]] for line in logged()] == [names]


async def test_a_timed_function_is_otherwise_the_same(auto):
    steps = "lib:function lib:coroutine lib:generator lib:stream"
    auto(app_that_returns(1), {"lib": LIBRARY}, STEPS=steps)
    lib = sys.modules["lib"]
    assert str(inspect.signature(lib.function)) == "(a, b=2, *, c=3)"
    assert inspect.getsource(lib.function).startswith("def function(")
    assert inspect.iscoroutinefunction(lib.coroutine)
    assert inspect.isgeneratorfunction(lib.generator)
    assert inspect.isasyncgenfunction(lib.stream)
    with pytest.raises(TypeError, match=r"function\(\) missing 1 required"):
        lib.function()

    next(generator := lib.generator())
    with pytest.raises(StopIteration, match="sent"):
        generator.send("sent")
    stream = lib.stream()
    assert [await anext(stream), await stream.asend(2)] == [1, 2]
    assert await stream.athrow(KeyError()) == "caught"
    await stream.aclose()
    assert lib.closed == [True]


FASTAPI = """
from __future__ import annotations
from fastapi import Depends, FastAPI
from stepwatch import timed_step

app = FastAPI()

def factor():
    yield 2

@timed_step("mine")
def already():
    pass

@app.get("/{n}")
def endpoint(n: int, factor: int = Depends(factor)):
    already()
    return n * factor

endpoint(1, 1)  # To warm up.
"""
LITESTAR = """
from litestar import Litestar, get

@get("/21")
async def endpoint() -> int:
    return 42

app = Litestar([endpoint], logging_config=None)
"""


@pytest.mark.parametrize(
    ("source", "steps", "names"),
    [
        (FASTAPI, "main:endpoint main:factor main:already", ["factor", "endpoint", "mine"]),
        (LITESTAR, "main:endpoint", ["endpoint"]),
    ],
    ids=["FastAPI", "Litestar"],
)
async def test_what_a_decorator_has_registered_is_timed(auto, logged, source, steps, names):
    assert (await call(auto(source, STEPS=steps), "GET", "/21")).body == b"42"
    assert [[step["name"] for step in line["steps"]] for line in logged()] == [names]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("lib:Model.encod", "lib:Model.encod: Model has no encod. Did you mean lib:Model.encode?"),
        ("lib:MODEL2.encode", "lib has no MODEL2. Did you mean lib:"),
        ("lib:encode", "Did you mean lib:Model.encode or lib:Other.encode?"),
        ("lib:Function", "Did you mean lib:function"),
        ("latte:work", "there is no module latte. Did you mean late"),
        ("lib.function", "needs a module, a colon and a name"),
        ("lib:Model", "is a class. Name one of its methods, such as lib:Model.encode."),
        ("lib:Model.size", "is not a function or method: its type is int."),
        ("lib:later.encode", "later is None once lib is imported"),
        ("lib:slotted.run", "cannot be timed"),
        ("builtins:str.split", "cannot be timed"),
        ("json:dumps", "json:dumps cannot be timed: it is in the standard library"),
        ("lib:dumps", "in the standard library"),
        ("time:sleep", "in the standard library"),
        ("json:JSONEncoder.encode", "in the standard library"),
    ],
)
def test_a_wrong_name_fails_at_start_up(refusal, step, message):
    files = {"lib": LIBRARY, "late": "def work(): pass"}
    assert message in refusal(app_that_returns(1), files, STEPS=step)


async def test_a_module_that_the_app_imports_later_is_not_imported_for_it(auto, caplog):
    files = {"lib": LIBRARY, "late": "def work(): return 1"}
    app = auto(app_that_returns("__import__('late').work()"), files, STEPS="late:wrok")
    assert "late" not in sys.modules
    assert (await call(app)).body == b"1"
    eventually(lambda: "wrok is not timed. late:wrok: late has no wrok. Did you" in caplog.text)


async def test_the_manuals_example(auto, logged):
    manual = (ROOT / "docs" / "run.md").read_text()
    source, name, step = re.search(
        r"(?s)```python(.*?)```.*? run (\S+) --step (\S+)", manual
    ).groups()
    reply = await call(auto(source, APP=name, STEPS=step), "POST", "/score?text=hello")
    assert reply.body == b"5"
    assert [[step["name"] for step in line["steps"]] for line in logged()] == [["encode"]]
