"""Certificates, checked at start-up so that a wrong file is named before a client connects."""

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from chiasm.core.errors import FatalError


@dataclass(frozen=True)
class Tls:
    """The PEM files of one side of a connection.

    With an `authority`, peers must show a certificate that it has signed.
    """

    cert: str
    key: str
    authority: str | None = None

    def __post_init__(self) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"the certificate {self.cert} with the key {self.key}"
        try:
            context.load_cert_chain(self.cert, self.key, password="")
            if self.authority:
                files = f"the authority {self.authority}"
                context.load_verify_locations(self.authority)
        except OSError as error:
            raise FatalError(
                f"Cannot use {files}: {error.strerror}. Files must be PEM, and a key must match "
                "its certificate and have no password."
            ) from None

    def server_credentials(self) -> grpc.ServerCredentials:
        authority, key, cert = self._read()
        return grpc.ssl_server_credentials([(key, cert)], authority, authority is not None)

    def channel_credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self._read())

    def _read(self) -> tuple[bytes | None, bytes, bytes]:
        authority = Path(self.authority).read_bytes() if self.authority else None
        return authority, Path(self.key).read_bytes(), Path(self.cert).read_bytes()
