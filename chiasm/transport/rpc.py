"""gRPC servers and channels, set up alike for every service."""

from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from chiasm.core.errors import ChiasmError, Code, FatalError
from chiasm.core.limits import MAX_REQUEST_BYTES
from chiasm.transport.tls import Tls

_Status = health_pb2.HealthCheckResponse

# gRPC answers pings on its own threads, so a busy peer passes and a frozen one fails its calls.
_TRANSPORT = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    # Room for a whole image's features, without waiting for the window to grow.
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.max_frame_size", 4 << 20),
]
_SERVER = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
    # Otherwise a second server on the same port would silently take half of the calls.
    ("grpc.so_reuseport", 0),
]
_CLIENT = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.enable_http_proxy", 0),
    # We retry on another replica ourselves; gRPC's retries would keep a copy of every message.
    ("grpc.enable_retries", 0),
]


def open_channel(address: str, tls: Tls | None = None, host: str = "") -> grpc.aio.Channel:
    """The peer's certificate must name `host`, which `address` was resolved from."""
    if tls is None or address.startswith("unix:"):
        return grpc.aio.insecure_channel(address, options=_TRANSPORT + _CLIENT)
    options = [*_TRANSPORT, *_CLIENT, ("grpc.ssl_target_name_override", host)]
    return grpc.aio.secure_channel(address, tls.channel_credentials(), options)


class Server:
    """One service with health and reflection. It listens while it loads, but takes no work.

    A Unix socket never has TLS: its file's permissions guard it.
    """

    def __init__(
        self,
        service: str,
        address: str,
        tls: Tls | None = None,
        *,
        interceptors: Sequence[grpc.aio.ServerInterceptor] = (),
        option: str = "HOST:PORT",
    ) -> None:
        self.grpc = grpc.aio.server(options=_TRANSPORT + _SERVER, interceptors=interceptors)
        self._service = service
        # Why the service takes no work.
        self.problem: str | None = "still loading"
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        try:
            if tls is None or address.startswith("unix:"):
                self.port = self.grpc.add_insecure_port(address)
            else:
                self.port = self.grpc.add_secure_port(address, tls.server_credentials())
        except RuntimeError:
            raise FatalError(
                f"Cannot listen on {address}: the port is in use, or that is not an address of "
                f"this machine. Choose another {option}."
            ) from None

    async def start(self) -> None:
        await self._health.set("liveness", _Status.SERVING)
        await self.refuse("still loading")
        await self.grpc.start()

    async def accept(self) -> None:
        await self._set(None, _Status.SERVING)

    async def refuse(self, reason: str) -> None:
        await self._set(reason, _Status.NOT_SERVING)

    def refusal(self) -> ChiasmError | None:
        """What new work is answered with, while the service takes none."""
        return ChiasmError(Code.BACKEND_UNAVAILABLE, self.problem) if self.problem else None

    async def _set(self, refusal: str | None, status: int) -> None:
        self.problem = refusal
        for name in ("", self._service):
            await self._health.set(name, status)
