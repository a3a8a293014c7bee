"""The preStop hook of LLM and encoder pods. Its arguments are those of `is_needed`.

A Deployment stops an old pod as soon as a new one is ready. When the model changes, the old pod's
callers cannot use the new one, so this hook keeps it serving until they have gone. Pods of one
model share a hostname, so DNS tells them apart.
"""

import socket
import sys
import time
from urllib.request import ProxyHandler, build_opener

# A gateway takes requests for 5 s after it has left DNS. This also outlasts a failed look-up.
GRACE_S = 10


def addresses(name: str) -> set[str]:
    try:
        return {str(found[4][0]) for found in socket.getaddrinfo(name, None)}
    except OSError:
        return set()


def is_ready(ip: str, port: str) -> bool:
    host = f"[{ip}]" if ":" in ip else ip
    try:
        build_opener(ProxyHandler({})).open(f"http://{host}:{port}/readyz", timeout=5).close()
    except OSError:
        return False
    return True


def is_needed(hostname: str, service: str, callers: str, port: str, encoders: str = "") -> bool:
    """`service`, `callers` and `encoders` name Services, and `port` has the pods' probes."""

    def has_ours(name: str) -> bool:
        return bool(addresses(f"{hostname}.{name}"))

    def has_successor(name: str) -> bool:
        return any(is_ready(ip, port) for ip in addresses(name) - addresses(f"{hostname}.{name}"))

    # Until a pod of another model is ready, that pod may be waiting for this one's GPUs.
    if not has_successor(service):
        return False
    # A gateway reads no weights. If only those change, new gateways call the old LLM pods too, and
    # need them for pictures until the new ones have an encoder.
    return has_ours(callers) or bool(
        encoders and has_ours(encoders) and not has_successor(encoders)
    )


def main(*arguments: str) -> None:
    deadline = 0.0
    while (needed := is_needed(*arguments)) or time.monotonic() < deadline:
        if needed:
            deadline = time.monotonic() + GRACE_S
        time.sleep(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
