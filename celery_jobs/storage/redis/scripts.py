"""Loads the Lua scripts and runs them. lua/lib/base.lua describes the keys."""

import hashlib
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import msgspec

from celery_jobs.errors import StorageRefused
from celery_jobs.storage.redis.connection import ScriptMissing
from celery_jobs.storage.redis.server import Server


def _load() -> Iterator[tuple[str, tuple[str, str]]]:
    """Each script's name, digest and source: the files of lua/lib that it uses, then its text."""
    folder = files(__package__).joinpath("lua")
    library = {file.name: file.read_text("utf-8") for file in folder.joinpath("lib").iterdir()}
    for file in filter(lambda file: file.is_file(), folder.iterdir()):
        is_for_any_schema = file.name in ("migrations.lua", "values.lua")
        always = ["base"] if is_for_any_schema else ["base", "schema_check"]
        for section in file.read_text("utf-8").split("-- name: ")[1:]:
            name, _, text = section.partition("\n")
            uses = text.partition("\n")[0].split()[2:] if text.startswith("-- uses:") else []
            source = "".join(library[f"{one}.lua"] for one in always + uses) + text
            yield name, (hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest(), source)


SCRIPTS = dict(_load())


def run_script(
    server: Server,
    name: str,
    request: Any,
    blobs: Sequence[bytes] = (),
    replicated: bool = False,
) -> Any:
    """`request` goes as JSON, and refers to `blobs` by number."""
    digest, source = SCRIPTS[name]
    try:
        arguments = b"1", server.prefix, msgspec.json.encode(request), *blobs
    except (TypeError, UnicodeError) as error:
        raise StorageRefused(f"Redis cannot take this request: {error}") from error
    urgent = name == "renew"
    try:
        return server.run(b"EVALSHA", digest, *arguments, replicated=replicated, urgent=urgent)
    except ScriptMissing:
        return server.run(b"EVAL", source, *arguments, replicated=replicated, urgent=urgent)
