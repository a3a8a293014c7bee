"""Messages on a byte stream: a 4-byte length, then MessagePack."""

from typing import Any

from msgspec import DecodeError, msgpack

_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(4) + body


class Deframer:
    """Splits a byte stream into messages of one `kind`."""

    def __init__(self, kind: Any, max_bytes: int = 1 << 32) -> None:
        self._max_bytes = max_bytes
        self._decode = msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages, start = self._buffer, [], 0
        buffer += data
        while (stop := start + 4 + int.from_bytes(buffer[start : start + 4])) <= len(buffer):
            messages.append(self._decode(buffer[start + 4 : stop]))
            start = stop
        del buffer[:start]
        if len(buffer) >= 4 and int.from_bytes(buffer[:4]) > self._max_bytes:
            raise DecodeError("The next message is too long.")
        return messages
