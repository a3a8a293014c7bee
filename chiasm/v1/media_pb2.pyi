from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Excerpt(_message.Message):
    __slots__ = ("width", "height", "page", "dpi", "times_s", "time_position")
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    PAGE_FIELD_NUMBER: _ClassVar[int]
    DPI_FIELD_NUMBER: _ClassVar[int]
    TIMES_S_FIELD_NUMBER: _ClassVar[int]
    TIME_POSITION_FIELD_NUMBER: _ClassVar[int]
    width: int
    height: int
    page: int
    dpi: int
    times_s: _containers.RepeatedScalarFieldContainer[float]
    time_position: int
    def __init__(self, width: _Optional[int] = ..., height: _Optional[int] = ..., page: _Optional[int] = ..., dpi: _Optional[int] = ..., times_s: _Optional[_Iterable[float]] = ..., time_position: _Optional[int] = ...) -> None: ...
