from chiasm.v1 import common_pb2 as _common_pb2
from chiasm.v1 import media_pb2 as _media_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EncoderServiceInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EncoderServiceInfoResponse(_message.Message):
    __slots__ = ("model", "hidden_size", "calls", "tiles_encoded", "tiles_waiting", "cache_bytes", "kernel_fallbacks", "batch_invariant")
    class KernelFallbacksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    TILES_ENCODED_FIELD_NUMBER: _ClassVar[int]
    TILES_WAITING_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    model: _common_pb2.ModelIdentity
    hidden_size: int
    calls: int
    tiles_encoded: int
    tiles_waiting: int
    cache_bytes: int
    kernel_fallbacks: _containers.ScalarMap[str, str]
    batch_invariant: bool
    def __init__(self, model: _Optional[_Union[_common_pb2.ModelIdentity, _Mapping]] = ..., hidden_size: _Optional[int] = ..., calls: _Optional[int] = ..., tiles_encoded: _Optional[int] = ..., tiles_waiting: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., kernel_fallbacks: _Optional[_Mapping[str, str]] = ..., batch_invariant: _Optional[bool] = ...) -> None: ...

class EncodeRequest(_message.Message):
    __slots__ = ("image", "max_tiles", "row_start", "row_stop", "min_pixels", "max_pixels", "cache_salt", "excerpt", "file_digest", "adapter")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    MAX_TILES_FIELD_NUMBER: _ClassVar[int]
    ROW_START_FIELD_NUMBER: _ClassVar[int]
    ROW_STOP_FIELD_NUMBER: _ClassVar[int]
    MIN_PIXELS_FIELD_NUMBER: _ClassVar[int]
    MAX_PIXELS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    EXCERPT_FIELD_NUMBER: _ClassVar[int]
    FILE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    image: bytes
    max_tiles: int
    row_start: int
    row_stop: int
    min_pixels: int
    max_pixels: int
    cache_salt: bytes
    excerpt: _media_pb2.Excerpt
    file_digest: bytes
    adapter: str
    def __init__(self, image: _Optional[bytes] = ..., max_tiles: _Optional[int] = ..., row_start: _Optional[int] = ..., row_stop: _Optional[int] = ..., min_pixels: _Optional[int] = ..., max_pixels: _Optional[int] = ..., cache_salt: _Optional[bytes] = ..., excerpt: _Optional[_Union[_media_pb2.Excerpt, _Mapping]] = ..., file_digest: _Optional[bytes] = ..., adapter: _Optional[str] = ...) -> None: ...

class StoreRequest(_message.Message):
    __slots__ = ("file", "cache_salt")
    FILE_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    file: bytes
    cache_salt: bytes
    def __init__(self, file: _Optional[bytes] = ..., cache_salt: _Optional[bytes] = ...) -> None: ...

class StoreResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("row_start", "features", "image_rows", "decode_s", "encode_s")
    ROW_START_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_ROWS_FIELD_NUMBER: _ClassVar[int]
    DECODE_S_FIELD_NUMBER: _ClassVar[int]
    ENCODE_S_FIELD_NUMBER: _ClassVar[int]
    row_start: int
    features: _common_pb2.Tensor
    image_rows: int
    decode_s: float
    encode_s: float
    def __init__(self, row_start: _Optional[int] = ..., features: _Optional[_Union[_common_pb2.Tensor, _Mapping]] = ..., image_rows: _Optional[int] = ..., decode_s: _Optional[float] = ..., encode_s: _Optional[float] = ...) -> None: ...
