"""Mutual TLS for the connections between a replica's nodes."""

import ssl

from chiasm.options import CommonOptions
from chiasm.options.tls import tls_between_services


def node_context(options: CommonOptions, *, server: bool) -> ssl.SSLContext | None:
    """None unless the services use mutual TLS.

    Each side accepts any certificate that the authority has signed, as services do of their
    callers. So certificates need not name the host in --dist-addr, which is often an address.
    """
    if (tls := tls_between_services(options)) is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_cert_chain(tls.cert, tls.key)
    context.load_verify_locations(tls.authority)
    return context
