"""The exceptions that this library raises."""

from kombu.exceptions import DecodeError, EncodeError, OperationalError


class ConfigurationError(ValueError):
    """A setting, URL, key or Job option is wrong."""


class QueueUnavailable(OperationalError):  # type: ignore[misc]
    """The storage or the broker did not answer in time.

    After a dispatch, `id` is the job's id: the job may have been stored all the same.
    """

    id: str | None = None


class Contention(QueueUnavailable):
    """Other writers kept the storage locked for too long. Nothing was written."""


class StorageRefused(RuntimeError):
    """The storage will never take this write: it is too large, or malformed."""


class PayloadTooLarge(EncodeError, ValueError):  # type: ignore[misc]
    """A job is larger than `jobs_max_payload`."""


class UnreadableMessage(DecodeError):  # type: ignore[misc]
    """A message is malformed, or may not be run as it is."""


class DecryptionError(UnreadableMessage):
    """The key is missing, or the ciphertext was changed or moved."""


class UnknownTask(UnreadableMessage):
    """The worker has no task of this name."""


class JobNotFound(LookupError):
    """No failed job has this id."""


class ChordFailed(RuntimeError):
    """The job belongs to a chord that can no longer use its result."""


class NotListable(RuntimeError):
    """The broker or the storage cannot list the jobs that wait in it."""


class WrongArguments(TypeError):
    """An argument does not fit its annotation, or would not reach the handler as it was sent."""


class ResultDropped(RuntimeError):
    """The task has ended, and Redis had no room to keep its result."""


class NotInJob(RuntimeError):
    """`context()` was called outside a running Job."""


#: Those whose text says all that an operator needs, with no traceback.
EXPLAINED = (
    ConfigurationError,
    QueueUnavailable,
    StorageRefused,
    JobNotFound,
    ChordFailed,
    NotListable,
)
