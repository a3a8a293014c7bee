"""On a process's PYTHONPATH, answers its name lookups from the JSON file $TEST_HOSTS alone."""

import ipaddress
import json
import os
import socket
from pathlib import Path

import uvloop

_real = socket.getaddrinfo


def getaddrinfo(host, port, *arguments, **options):
    try:
        addresses = [str(ipaddress.ip_address(host))]
    except ValueError:
        addresses = json.loads(Path(os.environ["TEST_HOSTS"]).read_text()).get(host)
    if not addresses:
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [entry for ip in addresses for entry in _real(ip, port, *arguments, **options)]


async def on_loop(loop, host, port, **options):
    return getaddrinfo(host, port, **options)


socket.getaddrinfo, uvloop.Loop.getaddrinfo = getaddrinfo, on_loop
