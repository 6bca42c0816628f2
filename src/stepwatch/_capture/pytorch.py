"""Asks PyTorch whether it is recording a graph. It uses torch only if the app has imported it."""

from collections.abc import Callable
from sys import modules

COMPILER = "torch._dynamo"
"""The module behind `torch.compile`. To save a call, steps first test `COMPILER in modules`."""


def is_compiling() -> bool:
    """Tell whether `torch.compile` is reading this code, rather than Python running it.

    The compiler works the answer out as it reads, so the branch not taken adds nothing to a graph.
    """
    try:
        return COMPILER in modules and modules["torch.compiler"].is_dynamo_compiling()
    except (KeyError, AttributeError):  # torch is older than 2.3.
        return False


def is_compiling_in_any_thread() -> bool:
    """Tell whether a compilation is under way. Other threads may be serving meanwhile."""
    try:
        return COMPILER in modules and modules["torch.compiler"].is_compiling()
    except (KeyError, AttributeError):
        return False


def is_capturing_a_graph() -> bool:
    """Tell whether this thread's CUDA stream is being captured, which a wait would make fail."""
    cuda = modules.get("torch.cuda")
    try:
        return bool(cuda and cuda.is_initialized() and cuda.is_current_stream_capturing())
    except AttributeError:  # Another thread is still importing torch.
        return False


def synchronize(sync: Callable[[], object]) -> None:
    """Call a step's `sync`, unless a CUDA graph is being captured."""
    if not is_capturing_a_graph():
        sync()
