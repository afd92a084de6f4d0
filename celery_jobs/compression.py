"""kombu's decompression, with a limit on what comes out."""

from pkgutil import resolve_name
from typing import Any

from kombu import compression

from celery_jobs.errors import UnreadableMessage

#: The most that `jobs_max_payload` can be, as Redis takes no more than 512 MiB in one value.
MAX_PAYLOAD_BYTES = 500_000_000
#: By name, as some builds of Python lack one or another.
_STREAMS = {
    "application/x-gzip": "zlib:decompressobj",
    "application/x-bz2": "bz2:BZ2Decompressor",
    "application/x-lzma": "lzma:LZMADecompressor",
}


def decompress(data: bytes, method: Any) -> bytes:
    try:
        if not (make := _STREAMS.get(compression._aliases.get(method, method))):
            return compression.decompress(data, method)  # type: ignore[no-any-return]
        stream = resolve_name(make)()
        unpacked: bytes = stream.decompress(data, MAX_PAYLOAD_BYTES + 1)
    except Exception:  # Each method has errors of its own.
        raise UnreadableMessage("The body cannot be decompressed") from None
    if not stream.eof or len(unpacked) > MAX_PAYLOAD_BYTES:
        raise UnreadableMessage(
            f"The compressed body is cut short, or unpacks to over {MAX_PAYLOAD_BYTES:,} bytes"
        )
    return unpacked
