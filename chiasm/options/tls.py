"""Reads the TLS options into credentials."""

from chiasm.core.errors import FatalError
from chiasm.options.common import CommonOptions
from chiasm.options.gateway import GatewayOptions
from chiasm.transport.tls import Tls


def tls_for_clients(options: GatewayOptions) -> Tls | None:
    if options.tls_cert is options.tls_key is None:
        return None
    if not (options.tls_cert and options.tls_key):
        raise FatalError("--tls-cert and --tls-key go together.")
    return Tls(options.tls_cert, options.tls_key)


def tls_between_services(options: CommonOptions) -> Tls | None:
    if options.mtls_cert is options.mtls_key is options.mtls_ca is None:
        return None
    if not (options.mtls_cert and options.mtls_key and options.mtls_ca):
        raise FatalError("--mtls-cert, --mtls-key and --mtls-ca go together.")
    return Tls(options.mtls_cert, options.mtls_key, options.mtls_ca)
