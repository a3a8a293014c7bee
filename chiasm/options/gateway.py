"""The gateway's options, and its file of API keys."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from chiasm.core.errors import FatalError
from chiasm.core.limits import MAX_IMAGES
from chiasm.options.declaring import option, positive
from chiasm.transport.addresses import http_url

_KEY_LINE = "A line is: KEY [name=NAME] [weight=W] [max_requests=N] [tokens_per_minute=N]"


class ReasoningParser(StrEnum):
    """vLLM's names. Both read `<think>` and `</think>`, and the prompt shows which comes next."""

    QWEN3 = "qwen3"
    DEEPSEEK_R1 = "deepseek_r1"
    NONE = "none"


@dataclass(frozen=True)
class GatewayOptions:
    """The options of `chiasm-gateway`, which `chiasm serve` also takes."""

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
    served_model_name: Annotated[
        str | None,
        option("Gateway", "Names that clients use, comma-separated, after --model-name."),
    ] = None
    chat_template: Annotated[
        str | None, option("Gateway", "A template's name, or a Jinja file. Default: the model's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        str | None,
        option("Gateway", 'Variables for the template, as JSON: {"enable_thinking": false}.'),
    ] = None
    reasoning_parser: Annotated[
        ReasoningParser | None,
        option("Gateway", "Return thinking apart from the answer. Default: the model family's."),
    ] = None
    min_pixels: Annotated[
        int | None,
        option("Gateway", "For Qwen models: the default least area of an image.", min=1, max=2**31),
    ] = None
    max_pixels: Annotated[
        int | None,
        option("Gateway", "For Qwen models: the default most area of an image.", min=1, max=2**31),
    ] = None
    mm_processor_kwargs: Annotated[
        str | None, option("Gateway", "Defaults for the request field of that name, as JSON.")
    ] = None
    limit_mm_per_prompt: Annotated[
        str | None,
        option("Gateway", 'The most files in a request, as JSON: {"image": 4, "video": 1}.'),
    ] = None
    request_memory_mib: Annotated[
        int, option("Gateway", "The most memory that all requests take in the gateway.", min=64)
    ] = 4096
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
        str | None, option("Security", "A file of more keys, one on each line, with their limits.")
    ] = None
    share_cache_between_tenants: Annotated[
        bool, option("Security", "Let requests with different API keys share cached prompts.")
    ] = False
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

    def read_api_keys(self) -> list["ApiKey"]:
        """A source that yields no key is an error, or a slip would leave the server open."""
        keys = []
        if self.api_keys is not None:
            keys += _keys_in(self.api_keys, "--api-keys")
        if self.api_keys_file is not None:
            try:
                text = Path(self.api_keys_file).read_text("utf-8-sig", errors="replace")
            except OSError as error:
                raise FatalError(f"Cannot read {self.api_keys_file}: {error.strerror}.") from None
            keys += _keys_in(re.sub(r"(?m)^[ \t]*#.*", "", text), self.api_keys_file)
        return _as_tenants(keys)

    def processor_options(self) -> dict[str, Any]:
        return _json_object(self.mm_processor_kwargs, "--mm-processor-kwargs")

    def template_variables(self) -> dict[str, Any]:
        return _json_object(self.default_chat_template_kwargs, "--default-chat-template-kwargs")

    def max_files(self, kind: str) -> int:
        """The most files of a kind, "image" or "video", in one request."""
        limit = _json_object(self.limit_mm_per_prompt, "--limit-mm-per-prompt").get(kind)
        limit = limit.get("count") if isinstance(limit, dict) else limit
        if limit is not None and (type(limit) is not int or limit < 0):
            raise FatalError('--limit-mm-per-prompt takes a count, as in {"image": 4}.')
        return MAX_IMAGES if limit is None else min(limit, MAX_IMAGES)


@dataclass(frozen=True)
class ApiKey:
    """A key, and the settings of its tenant. A limit of 0 is none."""

    secret: str = field(repr=False)
    name: str = ""
    weight: float = 1.0
    max_requests: int = 0
    tokens_per_minute: int = 0
    # False if the name is only the key's number.
    is_named: bool = True


# What may follow a key on its line, each with its values and their description.
_KEY_SETTINGS: dict[str, tuple[str, Callable[[str], Any], str]] = {
    "name": (
        r"(?!key-[0-9]+$)[A-Za-z0-9_.@-]{1,64}",
        str,
        "letters, digits and _.@-, but not key-N",
    ),
    "weight": (r"[1-9][0-9]{0,5}(\.[0-9]+)?|0?\.0{0,2}[1-9][0-9]*", float, "a number from 0.001"),
    "max_requests": ("[1-9][0-9_]{0,11}(?<!_)", lambda n: int(n.replace("_", "")), "a count"),
    "tokens_per_minute": ("[1-9][0-9_]{0,15}(?<!_)", lambda n: int(n.replace("_", "")), "a count"),
}


def _keys_in(text: str, source: str) -> list[ApiKey]:
    """An error never quotes the text, since any word of it may be a key."""
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        for secret, *words in map(str.split, listed(line)):
            where = f"{source}, line {number}"
            if not re.fullmatch("[!-~]+", secret):
                raise FatalError(f"A key in {where} has a character that is not ASCII.")
            # Otherwise `KEY, name=a` would make a guessable key of `name=a`.
            if re.match(f"({'|'.join(_KEY_SETTINGS)})=", secret):
                raise FatalError(f"{where} has a setting where a key should be. {_KEY_LINE}")
            keys.append(ApiKey(secret, **dict(_key_setting(word, where) for word in words)))
    if not keys:
        raise FatalError(f"{source} holds no API key.")
    return keys


def _key_setting(word: str, where: str) -> tuple[str, Any]:
    name, _, value = word.partition("=")
    if name not in _KEY_SETTINGS:
        raise FatalError(f"A key in {where} has a space, or an unknown setting. {_KEY_LINE}")
    pattern, convert, description = _KEY_SETTINGS[name]
    if not re.fullmatch(pattern, value):
        raise FatalError(f"The {name} in {where} must be {description}.")
    return name, convert(value)


def _as_tenants(keys: list[ApiKey]) -> list[ApiKey]:
    """Numbers the keys that have no name, and gives the keys of one name the same settings."""
    by_secret: dict[str, ApiKey] = {}
    by_name: dict[str, ApiKey] = {}
    for key in keys:
        earlier = by_secret.setdefault(key.secret, key)
        if earlier == ApiKey(key.secret):
            by_secret[key.secret] = key
        elif key not in (earlier, ApiKey(key.secret)):
            raise FatalError("An API key is listed twice, with different settings.")
        if key.name and key != ApiKey(key.secret, key.name):
            first = by_name.setdefault(key.name, key)
            if replace(first, secret=key.secret) != key:
                raise FatalError(f"The keys of the tenant {key.name} have different settings.")
    return [
        replace(by_name.get(key.name, key), secret=key.secret)
        if key.name
        else replace(key, name=f"key-{number}", is_named=False)
        for number, key in enumerate(by_secret.values(), 1)
    ]


def _json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise FatalError(f"{flag} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise FatalError(f"{flag} must be a JSON object.")
    return value


def listed(text: str | None) -> list[str]:
    """The items of a comma-separated option."""
    return [item.strip() for item in (text or "").split(",") if item.strip()]
