"""The `jobs_*` settings of a Celery app, checked once at first use."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from celery_jobs import parsing
from celery_jobs.compression import MAX_PAYLOAD_BYTES
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import ConfigurationError
from celery_jobs.storage import Retention

DEFAULTS: dict[str, Any] = {
    "jobs_database_url": None,
    "jobs_lease": 30,
    "jobs_dispatch_timeout": 5,
    "jobs_max_payload": 16 * 1024 * 1024,
    "jobs_task_failures": 10_000,
    "jobs_retention_bytes": 64 * 1024 * 1024,
    "jobs_history": "7d",
    "jobs_history_payloads": None,
    "jobs_key": None,
    "jobs_encryption": None,
    "jobs_encrypt_tasks": {},
    "jobs_middleware": (),
    "jobs_async_concurrency": 50,
    "jobs_scope_headers": ["_schema_name"],
}
MODES = ("read", "write", "require")


@dataclass(frozen=True)
class Settings:
    database_url: str | None
    lease: float
    dispatch_timeout: float
    max_payload: int
    task_failures: int
    retention_bytes: int
    history: float
    #: None for only where they are encrypted.
    history_payloads: bool | None
    keyring: Keyring
    encryption: str
    encrypt_tasks: Mapping[str, bool]
    middleware: tuple[Any, ...]
    async_concurrency: int
    scope_headers: tuple[str, ...]

    def __repr__(self) -> str:
        return "<Settings>"  # The URL may hold a password.

    @property
    def retention(self) -> Retention:
        """The limits on plain tasks' failures."""
        return Retention(self.task_failures, self.retention_bytes)

    @property
    def keeps_arguments(self) -> bool:
        """Whether history has those of most jobs."""
        return bool(self.keyring) if self.history_payloads is None else self.history_payloads

    @classmethod
    def defaults(cls) -> Settings:
        """For a program that opens the broker URL with no app."""
        return cls.read({})

    @classmethod
    def read(cls, conf: Any) -> Settings:
        given = _given(conf)
        keyring, mode = _keyring(given["jobs_key"]), _mode(given["jobs_encryption"] or "require")
        if not keyring:
            _refuse_plaintext(conf, given["jobs_encryption"] and mode)
        return cls(
            database_url=_url(given["jobs_database_url"]),
            lease=parsing.seconds("jobs_lease", given["jobs_lease"], 1),
            dispatch_timeout=parsing.seconds(
                "jobs_dispatch_timeout", given["jobs_dispatch_timeout"], 0.1
            ),
            max_payload=parsing.integer(
                "jobs_max_payload (bytes)", given["jobs_max_payload"], 1, MAX_PAYLOAD_BYTES
            ),
            task_failures=parsing.integer(
                "jobs_task_failures", given["jobs_task_failures"], 0, 10**9
            ),
            retention_bytes=parsing.size("jobs_retention_bytes", given["jobs_retention_bytes"]),
            history=parsing.duration("jobs_history", given["jobs_history"]),
            history_payloads=_optional_flag(
                "jobs_history_payloads", given["jobs_history_payloads"]
            ),
            keyring=keyring,
            encryption=mode,
            encrypt_tasks=_patterns(given["jobs_encrypt_tasks"]),
            middleware=parsing.middleware("jobs_middleware", given["jobs_middleware"]),
            async_concurrency=parsing.integer(
                "jobs_async_concurrency", given["jobs_async_concurrency"], 1, 20_000
            ),
            scope_headers=_header_names(given["jobs_scope_headers"]),
        )


def _given(conf: Any) -> dict[str, Any]:
    """Celery ignores a name that it cannot place, which for a key would mean plaintext."""
    values = dict(DEFAULTS)
    for name in DEFAULTS:
        spellings = (name, f"CELERY_{name.upper()}", name.upper())
        values[name] = next(
            (value for value in map(conf.get, spellings) if value is not None), values[name]
        )
    for written in list(conf.keys()):
        name = str(written).lower().removeprefix("celery_")
        ours = name.startswith("job") and not str(written).startswith("JOB")
        if ours and name not in DEFAULTS and (meant := parsing.closest(name, DEFAULTS, 0.85)):
            raise ConfigurationError(f"{written} is not a setting; did you mean {meant}?")
    return values


def _optional_flag(what: str, value: Any) -> bool | None:
    return None if value is None else parsing.flag(what, value)


def _url(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ConfigurationError(
            "jobs_database_url is empty or not text; use a URL such as sqlite:////srv/shop/jobs.db"
        )
    return value.strip() if value else None


def _keyring(setting: Any) -> Keyring:
    sources = {"jobs_key": setting, "QUEUE_KEY": os.environ.get("QUEUE_KEY")}
    rings = [Keyring.parse(name, value) for name, value in sources.items() if value is not None]
    if len(rings) == 2 and rings[0].ids != rings[1].ids:
        raise ConfigurationError("jobs_key and QUEUE_KEY are both set, and differ; keep only one")
    return rings[0] if rings else Keyring([])


def _refuse_plaintext(conf: Any, mode: str | None) -> None:
    """Where there is no key, and the settings show that one was meant."""
    if any(conf.get(name) for name in ("queue_key", "QUEUE_KEY", "CELERY_QUEUE_KEY")):
        raise ConfigurationError(
            "QUEUE_KEY is read from the environment, not from the settings; name it jobs_key there"
        )
    if mode in ("write", "require"):
        raise ConfigurationError(f"jobs_encryption is {mode!r}, and no key is set; set QUEUE_KEY")


def _mode(value: Any) -> str:
    mode = str(value).strip().lower()
    if mode not in MODES:
        raise ConfigurationError(f"jobs_encryption is {value!r}; use 'read', 'write' or 'require'")
    return mode


def _patterns(value: Any) -> dict[str, bool]:
    words = {"true": True, "false": False}
    try:
        return {name.strip(): words[str(on).strip().lower()] for name, on in value.items()}
    except AttributeError, KeyError:
        raise ConfigurationError(
            f"jobs_encrypt_tasks is {value!r}; map task names or patterns to True or False, "
            "as in {'billing.*': True}"
        ) from None


def _header_names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set) or not all(isinstance(n, str) for n in names):
        raise ConfigurationError(
            f"jobs_scope_headers is {value!r}; use a list of header names, as in ['tenant']"
        )
    return tuple(sorted({name.strip() for name in names} - {""}))
