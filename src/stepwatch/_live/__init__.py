"""What a server is doing now: its open requests, and a sample of those that have just ended."""

from .publisher import Publisher

__all__ = ["Publisher"]
