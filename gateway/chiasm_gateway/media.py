"""Gets an image's bytes from what a request gives as its URL."""

import binascii

import pybase64

from chiasm.errors import ChiasmError, Code

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def read_image_url(url: str) -> bytes:
    """Takes a base64 data URL, whatever its MIME type says, or bare base64."""
    head, comma, payload = url.lstrip().partition(",")
    if not comma or not head.lower().startswith("data:"):
        if ":" in url[:32]:
            raise _invalid("only data: URLs are accepted. Send the file's bytes in base64.")
        payload = url
    elif not head.lower().endswith(";base64"):
        raise _invalid("its data: URL is not marked ;base64.")
    try:
        return pybase64.b64decode(payload, validate=True)
    except ValueError:
        pass  # line breaks, the URL-safe alphabet or missing padding take the slower way
    try:
        clean = payload.encode("ascii").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(clean + b"=" * (-len(clean) % 4), validate=True)
    except (binascii.Error, UnicodeError):
        raise _invalid("it is not valid base64.") from None


def _invalid(message: str) -> ChiasmError:
    return ChiasmError(Code.INVALID_IMAGE, message, "messages")
