"""What one installed app resolves at first use: its settings, its storage, its encryption."""

import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

from celery.app import app_or_default
from celery.app.routes import MapRoute
from kombu.serialization import prepare_accept_content

from celery_jobs.encryption.policy import Policy
from celery_jobs.errors import ConfigurationError, QueueUnavailable
from celery_jobs.event_publisher import EventPublisher
from celery_jobs.flow.names import load_salt
from celery_jobs.settings import Settings
from celery_jobs.storage import Storage, open_storage, require_full
from celery_jobs.storage.sqlite import SQLiteStorage

SALT_SECONDS = 2.0
EAGER = "task_always_eager"
_installed: list[weakref.ref[Runtime]] = []


class Broker(Enum):
    """The kinds of broker that differ in where jobs travel."""

    STORAGE = "jobs"
    REDIS = "redis"
    MEMORY = "memory"
    OTHER = "other"


_BROKERS = {
    "jobs": Broker.STORAGE,
    "redis": Broker.REDIS,
    "rediss": Broker.REDIS,
    "sentinel": Broker.REDIS,
    "memory": Broker.MEMORY,
}


class Runtime:
    def __init__(self, app: Any, storage: Storage | None) -> None:
        self.app = app
        self.given_storage = storage
        self._storage: Storage | None = None
        self._in_memory = SQLiteStorage(None)
        self._salts: dict[Storage, tuple[bytes, float]] = {}
        self._eager_names: dict[str | None, set[str]] = {}
        self._resolving = threading.RLock()
        #: Called after each write of new jobs, for runners whose storage has no wake-ups.
        self.on_dispatch: list[Callable[[], None]] = []
        #: By claim token and ties: until when such members of a batch may start unchecked.
        self.cleared: dict[tuple[str | None, str], float] = {}
        _installed.append(weakref.ref(self, _installed.remove))

    @cached_property
    def settings(self) -> Settings:
        return Settings.read(self.app.conf)

    @cached_property
    def encryption(self) -> Policy:
        settings = self.settings
        return Policy(settings.keyring, settings.encryption, settings.encrypt_tasks)

    @cached_property
    def tasks(self) -> Any:
        """Each read of `app.tasks` takes a lock."""
        return self.app.tasks

    @property
    def is_eager(self) -> bool:
        """Read each time, as tests switch it on and off. Asking Celery would take a tenth of a
        dispatch, so that is done only where the setting is on under one of its spellings."""
        conf = self.app.conf
        if conf.prefix not in self._eager_names:
            conf.get(EAGER)  # Loading the settings gives them their prefix.
            self._eager_names[conf.prefix] = {*spellings(conf, EAGER), "CELERY_ALWAYS_EAGER"}
        for name in self._eager_names[conf.prefix]:
            for layer in conf.maps:
                if layer.get(name):
                    return bool(conf[EAGER])
        return False

    @cached_property
    def accept(self) -> set[str]:
        return set(prepare_accept_content(self.app.conf.accept_content))

    @cached_property
    def broker_url(self) -> str:
        url = self.app.conf.broker_write_url or ""
        return (url if isinstance(url, str) else ";".join(url)).strip()

    @cached_property
    def broker(self) -> Broker:
        scheme = re.split(r"[+:]", self.broker_url.lower())[0]
        named = self.app.conf.broker_transport if scheme != "jobs" else None
        return _BROKERS.get(named or scheme, Broker.OTHER)

    @property
    def has_storage(self) -> bool:
        return bool(
            self.given_storage or self.settings.database_url or self.broker is not Broker.OTHER
        )

    @property
    def storage(self) -> Storage:
        return self._in_memory if self.is_eager else self.lasting_storage

    @property
    def lasting_storage(self) -> Storage:
        """The storage of jobs that are really sent, whether or not eager mode is on."""
        if self._storage is None:
            with self._resolving:
                storage = self._storage or self._resolve_storage()
                if isinstance(storage, SQLiteStorage):
                    exempts_none = all(self.settings.encrypt_tasks.values())
                    storage.is_encrypted = self.encryption.requires and exempts_none
                self._storage = storage
        return self._storage

    @property
    def storage_file(self) -> Path | None:
        """The absolute path of a SQLite storage."""
        storage = self.lasting_storage
        return storage.path if isinstance(storage, SQLiteStorage) else None

    def _resolve_storage(self) -> Storage:
        timeout = self.settings.dispatch_timeout
        named = self.given_storage or self.settings.database_url
        if self.broker is Broker.STORAGE and "+" in self.broker_url.partition(":")[0]:
            url = self.broker_url.partition("+")[2]
            if named and named not in (url, self.broker_url):
                raise ConfigurationError(
                    "The jobs+…:// broker URL names one storage, and jobs_database_url or "
                    'install(storage=…) another; remove one, or set broker_url = "jobs://"'
                )
            return open_storage(url, timeout, self._broker_options())
        if named:
            return named if isinstance(named, Storage) else open_storage(named, timeout)
        if self.broker is Broker.REDIS:
            broker = self.app.connection_for_write()  # It has read the URL and the settings.
            login = {"ssl": broker.ssl, "username": broker.userid, "password": broker.password}
            return open_storage(self.broker_url, timeout, self._broker_options() | login)
        if self.broker is Broker.MEMORY:
            return self._in_memory
        raise ConfigurationError(
            "This app has no storage for jobs; set jobs_database_url, or use a broker URL such as "
            "jobs+sqlite:////srv/shop/jobs.db"
        )

    def _broker_options(self) -> dict[str, Any]:
        return {"ssl": self.app.conf.broker_use_ssl, **self.app.conf.broker_transport_options}

    def wake_runners(self) -> None:
        for wake in self.on_dispatch:
            wake()

    def known_queues(self) -> list[str]:
        """The queues that the app's settings and tasks name, or that it has sent to."""
        return list(dict.fromkeys([*self.routed_queues(), *self.app.amqp.queues]))

    def routed_queues(self) -> list[str]:
        """The queues that the app's own tasks go to."""
        amqp = self.app.amqp
        routed = (
            amqp.router.route({"queue": getattr(task, "queue", None)}, name).get("queue")
            for name, task in self.app.tasks.items()
            if all(isinstance(route, MapRoute) for route in amqp.routes)
        )
        return [queue.name for queue in routed if queue]

    @property
    def flow_salt(self) -> bytes:
        """It is read again now and then, as a storage that has been replaced has a new one."""
        storage, now = self.storage, time.monotonic()
        salt, until = self._salts.get(storage, (None, 0.0))
        if salt is None or now > until:
            try:
                salt = load_salt(require_full(storage, "A flow rule"), self.settings.keyring)
            except QueueUnavailable:
                if salt is None:
                    raise
            self._salts[storage] = salt, time.monotonic() + SALT_SECONDS
        return salt

    @cached_property
    def event_publisher(self) -> EventPublisher:
        return EventPublisher(lambda: self.storage, self.settings.keyring)


def find_runtime(app: Any) -> Runtime | None:
    runtime: Runtime | None = getattr(app.amqp_cls, "runtime_for", lambda _: None)(app)
    return runtime


def runtime_of(app: Any) -> Runtime:
    if runtime := find_runtime(app):
        return runtime
    raise ConfigurationError(
        f"celery_jobs is not installed on the Celery app {app.main!r}; call "
        "celery_jobs.install(app) right after creating it, and after any change to app.amqp_cls"
    )


def spellings(conf: Any, setting: str) -> Sequence[str]:
    """The keys under which Celery looks for a setting: with the app's namespace, then without."""
    keys: Sequence[str] = conf._to_keys(setting)
    return keys


def current_app() -> Any:
    """Celery's current app. In a thread that has none, Celery makes up a blank one named
    "default"; the app that was installed last is what the caller means."""
    app = app_or_default()
    if app.main == "default" and not find_runtime(app) and _installed:
        return getattr(_installed[-1](), "app", app)
    return app


def current_runtime() -> Runtime:
    return runtime_of(current_app())
