"""Opens a storage from its URL."""

import re
from importlib import import_module

from celery_jobs.errors import ConfigurationError
from celery_jobs.storage.base import Storage

#: URL scheme to the folder under `storage` whose `from_url` opens it.
SCHEMES = {"sqlite": "sqlite"}


def open_storage(url: str, timeout: float = 5.0) -> Storage:
    """Check the URL and return its storage, which connects at first use."""
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower().removeprefix("jobs+")
    if not separator or scheme not in SCHEMES:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        found = f"starts with {scheme}://" if separator and scheme.isalnum() else "has no scheme"
        raise ConfigurationError(f"The storage URL {found}; use one of {known}")
    module = import_module(f"{__package__}.{SCHEMES[scheme]}")
    storage: Storage = module.from_url(f"{scheme}://{rest}", timeout)
    return storage


def mask_url(url: str) -> str:
    """The URL without its passwords, even where they are not escaped as they should be."""
    url = re.sub(r"(?i)(password=)[^&]*", r"\1**", url)
    return re.sub(r"(?s)(://[^:/@]*:).*@", r"\1**@", url)
