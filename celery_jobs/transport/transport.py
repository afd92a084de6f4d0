"""The kombu transport behind `jobs+…://` and `jobs://` broker URLs."""

from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from typing import Any

from kombu.exceptions import ChannelError
from kombu.transport import base

from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.publish.connections import runtime_for
from celery_jobs.settings import Settings
from celery_jobs.storage import FullStorage, Storage, open_storage, require_full
from celery_jobs.storage.sqlite import from_url as open_sqlite
from celery_jobs.storage.url import mask_url
from celery_jobs.transport.bindings import SavedBindings
from celery_jobs.transport.broadcasts import Subscriptions
from celery_jobs.transport.channel import Channel
from celery_jobs.worker.claims import Claims
from celery_jobs.worker.fetcher import Fetcher
from celery_jobs.worker.poller import Poller
from celery_jobs.worker.reaper import Reaper


class Transport(base.Transport):  # type: ignore[misc]
    driver_type = "jobs"  # Not "sql", for which Celery turns events off.
    driver_name = "celery-jobs"
    can_parse_url = True
    connection_errors = (QueueUnavailable,)
    channel_errors = (ChannelError,)

    def __init__(self, client: Any, **_: Any) -> None:
        self.client = client
        self._runtime = runtime_for(client)
        self.app = self._runtime and self._runtime.app
        self.channels: list[Channel] = []
        #: By name: the exchange's type, and whether it is durable.
        self.exchanges: dict[str, tuple[str, bool]] = {}
        self.transient: set[str] = set()
        #: True while a worker declares its queues, which then take one round trip together.
        self.is_starting_worker = False

    @cached_property
    def storage(self) -> Storage:
        if self._runtime:
            return self._runtime.lasting_storage
        return open_storage(self.client.hostname)

    @cached_property
    def claims(self) -> Claims:
        settings = self._runtime.settings if self._runtime else Settings.defaults()
        return Claims(self.storage, settings)

    @cached_property
    def poller(self) -> Poller:
        return Poller(self.storage, self.claims.health)

    @cached_property
    def subscriptions(self) -> Subscriptions | None:
        """None on a core storage, which has no broadcasts and keeps no bindings."""
        return Subscriptions(self.storage) if isinstance(self.storage, FullStorage) else None

    @cached_property
    def saved_bindings(self) -> SavedBindings:
        return SavedBindings(require_full(self.storage, "A binding"))

    def reap(self) -> None:
        """For consumers other than a Celery worker, which have no maintenance loop."""
        with self.claims.health.contact():
            Reaper(self.storage, self.claims.leases.seconds).reap()

    @property
    def implements(self) -> Any:
        # Celery turns remote control on where there is fanout.
        fanout = ["fanout"] if self.subscriptions else []
        return base.Transport.implements.extend(
            asynchronous=True, exchange_type=frozenset(["direct", "topic", *fanout])
        )

    def establish_connection(self) -> Transport:
        self.storage.check()
        return self

    def create_channel(self, connection: Any) -> Channel:
        self.channels.append(Channel(self))
        return self.channels[-1]

    def forget(self, channel: Channel, fetcher: Fetcher | None) -> None:
        """For a channel that has closed."""
        self.channels = [other for other in self.channels if other is not channel]
        if "poller" in vars(self):
            sources = self.poller.sources
            sources[:] = [one for one in sources if one is not channel and one is not fetcher]

    def close_connection(self, connection: Any) -> None:
        for channel in list(self.channels):
            channel.close()
        if "claims" in vars(self):
            self.claims.give_back_all()
            self.claims.try_flush()
        if "poller" in vars(self):
            self.__dict__.pop("poller").close()
        if self._runtime is None and "storage" in vars(self):
            self.storage.close()

    _collect = close_connection

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self.poller.attach(loop)

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        if not self.poller.wait(timeout):
            raise TimeoutError

    def driver_version(self) -> str:
        return version("celery-jobs")

    @classmethod
    def as_uri(cls, uri: str, include_password: bool = False, mask: str = "**") -> str:
        uri = uri if uri.startswith("jobs:") else f"jobs+{uri}"
        if uri.startswith("jobs+sqlite:"):
            with suppress(ConfigurationError):
                return f"jobs+sqlite:///{open_sqlite(uri.removeprefix('jobs+'), 0, {}).path}"
        return uri if include_password else mask_url(uri)

    @property
    def default_connection_params(self) -> dict[str, Any]:
        return {}
