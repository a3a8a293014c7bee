"""API keys."""

import hashlib
import hmac
from collections.abc import Iterable

from chiasm.core.errors import ChiasmError, Code


class ApiKeys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def refusal(self, authorization: bytes) -> ChiasmError | None:
        """Its time tells nothing of a key: neither its length, nor which one matched."""
        scheme, _, key = authorization.strip().partition(b" ")
        if scheme.lower() != b"bearer":
            message = "This server needs an API key, as the header 'Authorization: Bearer KEY'."
            return ChiasmError(Code.INVALID_API_KEY, message)
        digest = hashlib.sha256(key.strip()).digest()
        if sum(hmac.compare_digest(digest, known) for known in self._digests):
            return None
        return ChiasmError(Code.INVALID_API_KEY, "The API key is not one of this server's.")
