"""Opens a storage from its URL."""

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.base import Storage

#: By URL scheme: the folder under `storage` whose `from_url` opens it. Its extra has that name too.
SCHEMES = {
    "sqlite": "sqlite",
    "postgresql": "postgres",
    "postgres": "postgres",
    "postgresql+psycopg": "postgres",
    "redis": "redis",
    "rediss": "redis",
    "redis+socket": "redis",
    "sentinel": "redis",
    "valkey": "redis",
    "valkeys": "redis",
}


def open_storage(
    url: str, timeout: float = 5.0, options: Mapping[str, Any] | None = None
) -> Storage:
    """Check the URL and return its storage, which connects at first use.

    `options` are the broker's transport options, where the storage shares the broker's server.
    """
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower().removeprefix("jobs+")
    if not separator or scheme not in SCHEMES:
        readable = separator and re.fullmatch(r"[\w+]+", scheme)
        raise ConfigurationError(
            f"The storage URL {f'starts with {scheme}://' if readable else 'has no scheme'}; "
            "use one of sqlite:///, postgresql://, redis://, rediss:// or sentinel://"
        )
    folder = SCHEMES[scheme]
    try:
        module = import_module(f"{__package__}.{folder}")
    except ImportError as error:
        raise ConfigurationError(
            f"{scheme}:// needs a driver ({error}); install celery-jobs[{folder}]"
        ) from error
    storage: Storage = module.from_url(f"{scheme}://{rest}", timeout, options or {})
    return storage


def mask_url(url: str) -> str:
    """The URL without its passwords, even where they are not escaped as they should be."""
    url = re.sub(r"(?i)(password=)[^&]*", r"\1**", url)
    return re.sub(r"(?s)(://[^:/@]*:).*@", r"\1**@", url)
