"""What the gateway takes."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from chiasm.core.errors import FatalError
from chiasm.options.declaring import option, positive
from chiasm.transport.addresses import http_url


@dataclass(frozen=True)
class GatewayOptions:
    host: Annotated[
        str, option("Gateway", "The address to listen on, or unix:PATH for HTTP alone.")
    ] = "127.0.0.1"
    port: Annotated[int, option("Gateway", "The HTTP port.", min=1, max=65535)] = 23333
    grpc_port: Annotated[
        int | None,
        option(
            "Gateway", "The gRPC port; 0 is any free one. Default: --port + 1.", min=0, max=65535
        ),
    ] = None
    model_name: Annotated[
        str | None, option("Gateway", "The name that clients use. Default: MODEL as typed.")
    ] = None
    chat_template: Annotated[
        str | None, option("Gateway", "A template's name, or a Jinja file. Default: the model's.")
    ] = None
    access_log: Annotated[
        bool, option("Monitoring", "Log a line for each request. Without, it is a debug line.")
    ] = True
    api_keys: Annotated[
        str | None,
        option(
            "Security", "Keys that clients must send, comma-separated.", envvar="CHIASM_API_KEYS"
        ),
    ] = field(default=None, repr=False)
    api_keys_file: Annotated[
        str | None, option("Security", "A file of more keys, one on each line.")
    ] = None
    tls_cert: Annotated[
        str | None, option("Security", "A PEM certificate chain, to serve HTTP and gRPC with TLS.")
    ] = None
    tls_key: Annotated[str | None, option("Security", "That certificate's PEM key.")] = None
    allow_origins: Annotated[
        str | None,
        option("Security", "Origins whose pages may call the API (CORS), comma-separated, or *."),
    ] = None
    image_urls: Annotated[
        bool, option("Security", "Download the images that requests name by an http(s) URL.")
    ] = True
    image_url_timeout: Annotated[
        float, option("Security", "Seconds for all of a request's downloads.", callback=positive)
    ] = 30.0
    allowed_image_hosts: Annotated[
        str | None,
        option("Security", "Private hosts or CIDR networks that image URLs may reach, by commas."),
    ] = None
    allowed_image_folders: Annotated[
        str | None,
        option("Security", "Folders whose files requests may name as images, comma-separated."),
    ] = None

    @property
    def url(self) -> str:
        """How this machine reaches the HTTP port."""
        url = http_url(self.host, self.port)
        return url.replace("http://", "https://") if self.tls_cert else url

    def read_api_keys(self) -> list[str]:
        """A source that yields no key is an error, or a slip would leave the server open."""
        keys = []
        if self.api_keys is not None:
            keys += _keys_in(self.api_keys, "--api-keys")
        if self.api_keys_file is not None:
            try:
                text = Path(self.api_keys_file).read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise FatalError(f"Cannot read {self.api_keys_file}: {error.strerror}.") from None
            keys += _keys_in(re.sub(r"(?m)^\s*#.*", "", text), self.api_keys_file)
        return keys


def _keys_in(text: str, source: str) -> list[str]:
    keys = listed(text.replace("\n", ","))
    if not keys:
        raise FatalError(f"{source} holds no API key.")
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise FatalError(f"A key in {source} has a space, or a character that is not ASCII.")
    return keys


def listed(text: str | None) -> list[str]:
    """The items of a comma-separated option."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
