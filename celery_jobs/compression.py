"""kombu's decompression, with a limit on what comes out."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from typing import Any

from kombu import compression

from celery_jobs import interruption
from celery_jobs.errors import UnreadableMessage

#: The most that `jobs_max_payload` can be, as Redis takes no more than 512 MiB in one value.
MAX_PAYLOAD_BYTES = 500_000_000
#: Brotli has no limit of its own before version 1.2, and a dozen bytes can hold 16 MiB.
_BROTLI_STEP = 32


def _zlib(data: bytes) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    yield stream.decompress(data, MAX_PAYLOAD_BYTES + 1)
    if not stream.eof:
        raise EOFError


def _brotli(data: bytes) -> Iterator[bytes]:
    stream = compression.brotli.Decompressor()
    for start in range(0, len(data), _BROTLI_STEP):
        yield stream.process(data[start : start + _BROTLI_STEP])
    if not stream.is_finished():
        raise EOFError


def _as_file(module: str, data: bytes) -> Iterator[bytes]:
    with getattr(compression, module).open(BytesIO(data), "rb") as file:
        while piece := file.read(2**16):
            yield piece


_METHODS: dict[str, Callable[[bytes], Iterator[bytes]]] = {
    "application/x-gzip": _zlib,
    "application/x-brotli": _brotli,
    "application/x-bz2": partial(_as_file, "bz2"),
    "application/x-lzma": partial(_as_file, "lzma"),
    "application/zstd": partial(_as_file, "zstd"),
}


def decompress(data: bytes, method: Any) -> bytes:
    unpacked = BytesIO()
    try:
        if not (pieces := _METHODS.get(compression.get_encoder(method)[1])):
            return compression.decompress(data, method)  # type: ignore[no-any-return]
        for piece in pieces(data):
            if unpacked.tell() + len(piece) > MAX_PAYLOAD_BYTES:
                break
            unpacked.write(piece)
        else:
            return unpacked.getvalue()
    except Exception as error:  # Each method has errors of its own.
        interruption.reraise(error)
        raise UnreadableMessage("The body cannot be decompressed") from None
    raise UnreadableMessage(f"The compressed body unpacks to over {MAX_PAYLOAD_BYTES:,} bytes")
