"""API keys, and the limits of the tenants that they belong to."""

import contextlib
import hashlib
import hmac
import math
import time
from collections.abc import Iterable, Iterator

from chiasm.core.errors import ChiasmError, Code
from chiasm.options.gateway import ApiKey
from chiasm_gateway.generation.request import Tenant


class Quota:
    """A tenant's use of this gateway, held to its limits. A limit of 0 is none.

    Tokens come from a bucket that holds one minute's worth, and refills steadily. A request may
    start while any are left, and may overdraw them, since its answer's length is not known.
    """

    def __init__(self, tenant: Tenant, max_requests: int = 0, tokens_per_minute: int = 0) -> None:
        self.tenant = tenant
        self._max_requests = max_requests
        self._tokens_per_minute = tokens_per_minute
        self._in_flight = 0
        self._tokens = float(tokens_per_minute)
        self._refilled_at = time.monotonic()

    @contextlib.contextmanager
    def request(self) -> Iterator[None]:
        """Counts one request in flight, or refuses it."""
        if 0 < self._max_requests <= self._in_flight:
            raise self._over(f"{self._max_requests} requests at once", retry_after_s=1)
        self.check_tokens()
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    def check_tokens(self) -> None:
        if self._tokens_per_minute and (left := self._refill()) <= 0:
            wait_s = math.floor(-left * 60 / self._tokens_per_minute) + 1
            raise self._over(f"{self._tokens_per_minute} tokens a minute", wait_s)

    def spend(self, tokens: int) -> None:
        if self._tokens_per_minute:
            self._tokens = self._refill() - tokens

    def _refill(self) -> float:
        now = time.monotonic()
        earned = (now - self._refilled_at) * self._tokens_per_minute / 60
        self._tokens, self._refilled_at = min(self._tokens_per_minute, self._tokens + earned), now
        return self._tokens

    def _over(self, limit: str, retry_after_s: int) -> ChiasmError:
        message = f"{self.tenant.name} is at its limit of {limit}. Retry in {retry_after_s} s."
        return ChiasmError(Code.OVERLOADED, message, retry_after_s=retry_after_s)


class ApiKeys:
    """The server's keys. With none, every client is the one default tenant."""

    def __init__(self, keys: Iterable[ApiKey], *, share_cache: bool = False) -> None:
        self._digests: list[tuple[bytes, Quota]] = []
        self._quotas: dict[str, Quota] = {}
        for key in keys:
            digest = hashlib.sha256(key.secret.encode()).digest()
            if key.name not in self._quotas:
                # A numbered name may mean another key on another gateway, so it is no scope.
                scope = f"name {key.name}" if key.is_named else f"key {digest.hex()}"
                tenant = Tenant(key.name, key.weight, "" if share_cache else scope)
                self._quotas[key.name] = Quota(tenant, key.max_requests, key.tokens_per_minute)
            self._digests.append((digest, self._quotas[key.name]))
        self._open = Quota(Tenant())

    def __bool__(self) -> bool:
        return bool(self._digests)

    @property
    def tenant_names(self) -> list[str]:
        return list(self._quotas) or [self._open.tenant.name]

    def authenticate(self, authorization: bytes, api_key: bytes = b"") -> Quota:
        """Takes the headers Authorization and x-api-key, either of which may hold the key.

        Its time tells nothing of a key: neither its length, nor which one matched.
        """
        if not self._digests:
            return self._open
        scheme, _, bearer = authorization.strip().partition(b" ")
        given = [bearer] if scheme.lower() == b"bearer" else []
        given += [api_key] if api_key else []
        if not given:
            message = "This server needs an API key, as the header 'Authorization: Bearer KEY'."
            raise ChiasmError(Code.INVALID_API_KEY, message)
        matches = [
            quota
            for digest in (hashlib.sha256(key.strip()).digest() for key in given)
            for known, quota in self._digests
            if hmac.compare_digest(digest, known)
        ]
        if not matches:
            raise ChiasmError(Code.INVALID_API_KEY, "The API key is not one of this server's.")
        return matches[0]
