"""Reading what may not have come from a key holder, without running any of it."""

import io
import pickle
from typing import Any

PICKLE = "application/x-python-serialize"
#: The formats that are data only. Any other may run code as it is read.
INERT = frozenset({"application/json", "application/x-msgpack", "application/x-yaml"})

#: All that the record around an encrypted result holds, besides pickle's own types.
_RECORD_CLASSES = {
    ("celery_jobs.encryption.results", "EncryptedError"),
    ("datetime", "datetime"),
    ("datetime", "timedelta"),
    ("datetime", "timezone"),
}


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _RECORD_CLASSES:
            raise pickle.UnpicklingError(f"{module}.{name} has no place in a result's record")
        return super().find_class(module, name)


def unpickle_record(data: bytes) -> Any:
    return _RecordUnpickler(io.BytesIO(data)).load()
