"""Request ids, step timing and metrics for the ASGI app that serves your model."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._public import *  # noqa: F403
else:
    # The names are imported at first use, so that `stepwatch.auto` can import an app before any of
    # our dependencies. Some of those read variables at import, which the app may set in its code.

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            from . import _public

            globals().update({each: getattr(_public, each) for each in _public.__all__})
            globals()["__all__"] = _public.__all__
        if name not in globals():
            raise AttributeError(f"module 'stepwatch' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
