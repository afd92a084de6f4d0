"""Turns any of the Redis URL forms that Celery knows into connection settings."""

import ssl
from collections.abc import Mapping
from typing import Any

import redis
from kombu.utils.imports import symbol_by_name
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from celery_jobs.errors import ConfigurationError

_NO_RETRY = Retry(NoBackoff(), 0)
_SCHEMES = {"valkey": "redis", "valkeys": "rediss", "redis+socket": "unix", "sentinel": "redis"}
_FROM_OPTIONS = (
    "global_keyprefix",
    "master_name",
    "sentinel_kwargs",
    "min_other_sentinels",
    "client_name",
    "username",
    "password",
    "credential_provider",
)
_BAD_URL = (
    "The Redis URL cannot be read; write redis://user:password@host:6379/0, and %-escape any "
    "@ / ? # or % in the password"
)


def read_url(url: str, timeout: float, options: Mapping[str, Any]) -> tuple[str, Any]:
    """Return the prefix of all keys, and a redis-py pool that holds the connection settings."""
    scheme, _, rest = url.partition("://")
    first, *others = rest.split(f";{scheme}://")
    if others and scheme != "sentinel":
        raise ConfigurationError(
            "The URL lists several Redis servers, and jobs can live on only one; name it in "
            "jobs_database_url"
        )
    try:
        parts = [_parse(_SCHEMES.get(scheme, scheme), one) for one in (first, *others)]
    except ValueError:
        raise ConfigurationError(_BAD_URL) from None
    settings = {name: options[name] for name in _FROM_OPTIONS if options.get(name)}
    for part in reversed(parts):
        settings |= part
    if isinstance(provider := settings.get("credential_provider"), str):
        settings["credential_provider"] = _credential_provider(provider)
    if provider:  # As in kombu, it takes the place of the URL's user and password.
        settings.pop("username", None), settings.pop("password", None)
    if tls := options.get("ssl"):
        settings = {"connection_class": redis.SSLConnection, **_as_dict(tls), **settings}
    if "ssl_cert_reqs" in settings:
        _name_verification(settings)
    prefix = f"{settings.pop('global_keyprefix', '')}{{celery-jobs}}:"
    settings |= {"socket_timeout": timeout, "socket_connect_timeout": timeout, "protocol": 2}
    settings["decode_responses"] = False
    if "path" not in settings:
        settings["socket_keepalive"] = True
    try:
        if scheme == "sentinel":
            addresses = [(part.get("host"), part.get("port", 26379)) for part in parts]
            pool: Any = _sentinel_pool(addresses, settings, timeout)
        else:
            pool = redis.ConnectionPool(**settings)
        pool.connection_class(**pool.connection_kwargs)
    except TypeError as error:
        raise ConfigurationError(f"The Redis URL has an unknown option: {error}") from None
    return prefix, pool


def _parse(scheme: str, rest: str) -> dict[str, Any]:
    settings = dict(parse_url(f"{scheme}://{rest}"))  # type: ignore[no-untyped-call]
    path = rest.partition("?")[0].rpartition("@")[2].partition("/")[2].strip("/")
    if scheme != "unix" and ((path and not path.isdigit()) or "#" in rest):
        raise ValueError
    if "virtual_host" in settings:
        settings["db"] = int(settings.pop("virtual_host"))
    return settings


def _credential_provider(name: str) -> Any:
    try:
        provider = symbol_by_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(
            f"The Redis URL's credential_provider cannot be imported ({error}); write it as "
            "package.module.Class"
        ) from None
    return provider() if isinstance(provider, type) else provider


def _as_dict(tls: Any) -> dict[str, Any]:
    return dict(tls) if isinstance(tls, Mapping) else {}


def _name_verification(settings: dict[str, Any]) -> None:
    """Celery's docs spell it CERT_REQUIRED, and redis-py's "required"."""
    wanted = settings["ssl_cert_reqs"]
    if isinstance(wanted, str):
        settings["ssl_cert_reqs"] = wanted = wanted.lower().removeprefix("cert_")
    if wanted in ("none", ssl.CERT_NONE):
        settings["ssl_check_hostname"] = False


def _sentinel_pool(addresses: list[Any], settings: dict[str, Any], timeout: float) -> Any:
    if "master_name" not in settings:
        raise ConfigurationError(
            "A sentinel:// URL needs master_name, after ? or in broker_transport_options"
        )
    # Each Sentinel gets a share of the time, so that one that hangs cannot use it all.
    share = timeout / (len(addresses) + 1)
    asking = {"socket_timeout": share, "socket_connect_timeout": share, "retry": _NO_RETRY}
    asking |= settings.pop("sentinel_kwargs", None) or {}
    asking |= {"protocol": 2, "decode_responses": False}
    if password := settings.pop("sentinel_password", None):
        asking["password"] = password
    quorum = int(settings.pop("min_other_sentinels", 0))
    sentinel = Sentinel(addresses, quorum, asking)
    settings.pop("host", None), settings.pop("port", None)
    tls = settings.pop("connection_class", None) is not None
    return SentinelConnectionPool(settings.pop("master_name"), sentinel, ssl=tls, **settings)  # type: ignore[no-untyped-call]
