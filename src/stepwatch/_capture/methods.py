"""Decorating a function that `@classmethod` or `@staticmethod` may have wrapped already."""

from collections.abc import Callable
from typing import Any


def decorate_function(member: Any, decorator: Callable[[Any], Any]) -> Any:
    """Apply a decorator to a function. A class method or a static method stays one."""
    if isinstance(member, classmethod | staticmethod):
        return type(member)(decorate_function(member.__func__, decorator))
    return decorator(member)
