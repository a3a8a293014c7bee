"""When a request passed each point on the way to its first token."""

from dataclasses import dataclass

from chiasm.core.generation import Prefill


@dataclass
class Timeline:
    """Monotonic times. A point that has not been reached, or was passed over, is 0."""

    opened: float
    submitted: float = 0.0
    admitted: float = 0.0
    fetching: float = 0.0
    first_rows: float = 0.0
    # The encoder's own account of those rows.
    decode_s: float = 0.0
    encode_s: float = 0.0

    def encoder_took(self, decode_s: float, encode_s: float) -> None:
        if not self.first_rows:
            self.decode_s, self.encode_s = decode_s, encode_s

    def until(self, now: float, cached_tokens: int) -> Prefill:
        """The stage that the request is in runs up to `now`."""
        submitted = self.submitted or now
        scheduled = self.fetching or self.admitted or now
        first_rows = (self.first_rows or now) if self.fetching else scheduled
        return Prefill(
            cached_tokens,
            hash_s=submitted - self.opened,
            queue_s=scheduled - submitted,
            decode_s=self.decode_s,
            encode_s=self.encode_s,
            transfer_s=max(0.0, first_rows - scheduled - self.decode_s - self.encode_s),
            prefill_s=now - first_rows,
        )
