from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class AdapterRequest(_message.Message):
    __slots__ = ("digest", "address")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    digest: str
    address: str
    def __init__(self, digest: _Optional[str] = ..., address: _Optional[str] = ...) -> None: ...

class AdapterPiece(_message.Message):
    __slots__ = ("file", "data")
    FILE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    file: int
    data: bytes
    def __init__(self, file: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class AdapterPulled(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
