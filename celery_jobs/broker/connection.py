"""A connection to a stock broker on which every call has a time limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kombu.exceptions import OperationalError

from celery_jobs import interruption
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.runtime import Runtime

#: AMQP reply codes after which asking again cannot help: access refused, precondition failed,
#: frame error, not allowed.
_REFUSALS = (403, 406, 501, 530)
_TIMEOUT_OPTIONS = ("read_timeout", "write_timeout", "socket_timeout", "socket_connect_timeout")


@contextmanager
def timed_connection(runtime: Runtime) -> Iterator[Any]:
    """Connect for a few commands. Celery's own connections wait for a frozen broker for ever."""
    app, timeout = runtime.app, runtime.settings.dispatch_timeout
    configured = app.connection_for_write()
    # kombu would pass the options to SQLAlchemy, which refuses them.
    is_sql = configured.get_transport_cls().driver_type == "sql"
    options = {} if is_sql else dict.fromkeys(_TIMEOUT_OPTIONS, timeout)
    hosts = len(configured.alt) or 1
    connection = app.connection_for_write(
        connect_timeout=timeout / hosts, transport_options=options
    )
    try:
        with as_unavailable(connection):
            # Try each of the broker's failover URLs once.
            connection.ensure_connection(max_retries=hosts - 1, interval_start=0, interval_step=0)
            yield connection
            connection.release()
    finally:
        # Skip the closing handshake: a frozen broker would not answer.
        with interruption.suppress_errors():
            connection.collect(socket_timeout=0.01)


@contextmanager
def as_unavailable(connection: Any) -> Iterator[None]:
    """Turn the broker's errors into `QueueUnavailable`, or `ConfigurationError` for a refusal."""
    errors = (OSError, OperationalError, *connection.connection_errors, *connection.channel_errors)
    try:
        yield
    except QueueUnavailable:
        raise
    except errors as error:
        code = getattr(error, "reply_code", None) or getattr(error.__cause__, "reply_code", None)
        if code in _REFUSALS:
            raise ConfigurationError(
                f"RabbitMQ refuses the broker URL or the queue's settings: {error}"
            ) from None
        raise QueueUnavailable(f"The broker is unavailable: {error!r}") from error
