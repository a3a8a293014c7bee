"""When a request passed each point on the way to its first token."""

from dataclasses import dataclass

from chiasm.core.generation import Prefill


@dataclass
class Timeline:
    """One request's monotonic times. A point that was not reached, or was skipped, is 0."""

    opened: float
    submitted: float = 0.0
    fetching: float = 0.0
    first_rows: float = 0.0
    # Of its prefill. A long text may start before the first rows of the picture that follows it.
    started: float = 0.0
    # The encoder's own account of the first rows.
    decode_s: float = 0.0
    encode_s: float = 0.0

    def encoder_took(self, decode_s: float, encode_s: float) -> None:
        if not self.first_rows:
            self.decode_s, self.encode_s = decode_s, encode_s

    def until(self, now: float, cached_tokens: int) -> Prefill:
        """The stage that the request is in runs up to `now`."""
        submitted = self.submitted or now
        first_rows = (self.first_rows or now) if self.fetching else 0.0
        fetch_s = first_rows - self.fetching
        started = max(self.started or now, first_rows)
        return Prefill(
            cached_tokens,
            hash_s=submitted - self.opened,
            # Before the encoder was asked, and again from its first rows until a step had room.
            queue_s=max(0.0, started - submitted - fetch_s),
            decode_s=self.decode_s,
            encode_s=self.encode_s,
            transfer_s=max(0.0, fetch_s - self.decode_s - self.encode_s),
            prefill_s=now - started,
        )
