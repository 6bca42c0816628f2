"""When a request's chunks and tokens came."""


class Stream:
    """The few times that describe a stream of any length. They are readings of the clock."""

    def __init__(self) -> None:
        self.tokens = 0
        self._first_chunk_at: float | None = None
        self._last_chunk_at = 0.0
        self._first_report_tokens = 0
        self._first_report_at = self._last_report_at = 0.0

    def add_chunk(self, now: float) -> None:
        if self._first_chunk_at is None:
            self._first_chunk_at = now
        self._last_chunk_at = now

    def add_tokens(self, count: int, now: float) -> None:
        """Take a call of `report_tokens`. The caller holds the store's lock."""
        if not self.tokens:
            self._first_report_tokens, self._first_report_at = count, now
        self.tokens += count
        self._last_report_at = now

    def time_to_first_chunk(self, request_started_at: float) -> float | None:
        return None if self._first_chunk_at is None else self._first_chunk_at - request_started_at

    def time_to_first_token(self, request_started_at: float) -> float | None:
        """Return None if the only report was a total, which says nothing of the first token."""
        if self.tokens == 1 or self.tokens > self._first_report_tokens:
            return self._first_report_at - request_started_at
        return None

    def time_per_token(self) -> float | None:
        """Return the mean time between tokens, or None if that cannot be told."""
        tokens = self.tokens - self._first_report_tokens
        seconds = self._last_report_at - self._first_report_at
        if not tokens and self._first_chunk_at is not None:
            # One report gave the total, so only the chunks tell when the tokens came.
            tokens, seconds = self.tokens - 1, self._last_chunk_at - self._first_chunk_at
        return seconds / tokens if tokens > 0 and seconds > 0 else None
