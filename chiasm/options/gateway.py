"""What the gateway takes."""

from dataclasses import dataclass
from typing import Annotated

from chiasm.options.declaring import option


@dataclass(frozen=True)
class GatewayOptions:
    host: Annotated[str, option("Gateway", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, option("Gateway", "The HTTP port.", min=1, max=65535)] = 23333
    model_name: Annotated[
        str | None, option("Gateway", "The name that clients use. Default: MODEL as typed.")
    ] = None
    chat_template: Annotated[
        str | None, option("Gateway", "A template's name, or a Jinja file. Default: the model's.")
    ] = None
