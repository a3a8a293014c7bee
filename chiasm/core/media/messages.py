"""What passes between a worker and its parent: a MessagePack header, then raw bytes.

Nothing is pickled, so a worker that a file has taken over cannot run code in its parent.
"""

import socket
import struct
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

Header = TypeVar("Header")
ReaderName = Literal["pdf", "tiff", "video"]

_LENGTHS = struct.Struct("<QQ")
_MAX_BYTES = 2 << 30


class WorkerJob(Struct):
    """A call of one of a reader's methods. The file follows, unless the worker has it open."""

    reader: ReaderName
    method: str
    arguments: list[Any]
    same_file: bool
    cpu_s: float


class Reply(Struct):
    """A job's outcome. The pixels follow, if the method returned a picture."""

    value: Any = None
    problem: str | None = None
    # Whether the worker has grown so much that it should get no further job.
    spent: bool = False


def send(connection: socket.socket, header: Struct, payload: bytes = b"") -> None:
    encoded = msgspec.msgpack.encode(header)
    connection.sendall(_LENGTHS.pack(len(encoded), len(payload)) + encoded, socket.MSG_NOSIGNAL)
    if payload:
        connection.sendall(payload, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, kind: type[Header]) -> tuple[Header, bytes]:
    """Raises `EOFError` if the other side has gone."""
    header_bytes, payload_bytes = _LENGTHS.unpack(_read(connection, _LENGTHS.size))
    header = msgspec.msgpack.decode(_read(connection, header_bytes), type=kind)
    return header, _read(connection, payload_bytes)


def _read(connection: socket.socket, size: int) -> bytes:
    if size > _MAX_BYTES:
        raise EOFError
    parts = []
    while size:
        # One system call as a rule, so the thread waits for the GIL once and not for each packet.
        parts.append(connection.recv(size, socket.MSG_WAITALL))
        if not parts[-1]:
            raise EOFError
        size -= len(parts[-1])
    return b"".join(parts)
