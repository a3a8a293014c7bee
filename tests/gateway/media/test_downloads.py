"""The address check, as a pure function: nothing here resolves a name or opens a socket."""

from ipaddress import ip_address

import pytest

from chiasm.core.errors import FatalError
from chiasm_gateway.media.downloads import Downloader, is_public

PRIVATE = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.9 168.63.129.16
    169.254.169.254 172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1
    255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:a00:1::
    2001::1 fd00:ec2::254 fe80::1%eth0 fec0::1 ff0e::1
"""
PUBLIC = "1.2.3.4 172.32.0.1 2a00::1 ::ffff:1.2.3.4 64:ff9b::102:304"


def test_which_addresses_are_public():
    found = [text for text in (PRIVATE + PUBLIC).split() if is_public(ip_address(text))]
    assert found == PUBLIC.split()


@pytest.mark.parametrize(
    "host, address, permitted",
    [
        ("store.test", "192.168.0.4", True),
        ("evil.store.test", "192.168.0.4", False),
        ("any.test", "10.1.200.3", True),
        ("any.test", "10.2.0.1", False),
        ("any.test", "fd00::5", True),
        ("any.test", "1.2.3.4", True),
    ],
)
def test_an_operator_allows_names_and_networks(host, address, permitted):
    downloader = Downloader(["Store.test", "10.1.0.0/16", "[fd00::5]"])
    assert downloader.permits(host, ip_address(address)) == permitted


@pytest.mark.parametrize("entry", ["http://store.test", "store.test:80", "*.test", "10.0.0.0/40"])
def test_an_entry_that_could_never_match_is_an_error(entry):
    with pytest.raises(FatalError, match="allowed-image-hosts"):
        Downloader([entry])
