"""What the stored pickles were made of. Each callable takes a fake clock, and a quarter of a
second on it, to double a number.
"""

import functools

from stepwatch import configure, instrument_handler, timed_step


def double(clock, number):
    clock.advance(0.25)
    return 2 * number


async def double_later(clock, number):
    return double(clock, number)


def yield_double(clock, number):
    yield double(clock, number)


async def yield_double_later(clock, number):
    yield double(clock, number)


def return_coroutine(clock, number):
    return double_later(clock, number)


def wait_for_device():
    pass


class Doubler:
    def __call__(self, clock, number):
        return double(clock, number)


class Method:
    def predict(self, clock, number):
        return double(clock, number)


class Base:
    async def predict(self, clock, number):
        return double(clock, number)


class Inherited(Base):
    pass


class Holder:
    def __init__(self, predict):
        self.predict = predict


class Forwarder:
    def __getattr__(self, name):
        if name != "predict":
            raise AttributeError(name)
        return double


def patched_objects():
    """Return an object for each way in which `instrument_handler` patches one."""
    objects = {
        "method": Method(),
        "inherited_method": Inherited(),
        "function_attribute": Holder(double),
        "generator_attribute": Holder(yield_double),
        "callable_attribute": Holder(Doubler()),
        "forwarded": Forwarder(),
    }
    return {name: timed_as_iris(each) for name, each in objects.items()}


def patched_classes():
    """Return an object for each kind of member that `instrument_handler` patches in a class."""
    members = {
        "class_function": lambda self, clock, number: double(clock, number),
        "class_staticmethod": staticmethod(double),
        "class_classmethod": classmethod(lambda cls, clock, number: double(clock, number)),
        "class_callable": Doubler(),
        "class_descriptor": functools.partialmethod(lambda self, *args: double(*args)),
    }
    return {
        name: timed_as_iris(type("Handler", (), {"predict": member}))()
        for name, member in members.items()
    }


def timed_functions():
    """Return each kind of timed function, as the `predict` of an object."""
    timed = timed_step("predict", model_name="iris", model_version=3, sync=wait_for_device)
    functions = {
        "function": double,
        "coroutine": double_later,
        "generator": yield_double,
        "async_generator": yield_double_later,
        "function_that_returns_a_coroutine": return_coroutine,
    }
    return {name: Holder(timed(function)) for name, function in functions.items()}


def timed_as_iris(handler):
    return instrument_handler(handler, ["predict"], model_name="iris", model_version=3)


def model_with_metrics():
    """Return a timed model that holds a recorder, and one metric of each kind."""
    model = timed_as_iris(Method())
    model.recorder = recorder = configure(name="pickled", model_name="iris")
    model.rows = recorder.counter("rows", "Rows.", labels=["kind"])
    model.score = recorder.histogram("score", "Scores.")
    model.level = recorder.gauge("level", "A level.", mode="latest")
    return model
