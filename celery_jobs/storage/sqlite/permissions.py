"""Keeps the database's files to their owner and their group.

Nothing here opens a file that SQLite may have open: closing it would drop this process's locks.
"""

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

_SUFFIXES = ("", "-wal", "-shm", "-wake")
_SHARED_FOLDER = stat.S_ISGID | stat.S_IWGRP


def create(database: Path) -> None:
    """Make the empty file, if there is none. SQLite would let everyone read it."""
    if database.exists():
        return
    draft = Path(f"{database}-{secrets.token_hex(8)}")
    # Another process may come first. Any other problem is SQLite's to report.
    with suppress(OSError):
        draft.touch(0o660, exist_ok=False)
        try:
            is_shared = database.parent.stat().st_mode & _SHARED_FOLDER == _SHARED_FOLDER
            # The usual umask would keep the folder's other users from dispatching.
            if is_shared and draft.stat().st_mode & stat.S_IRGRP:
                draft.chmod(0o660)
            os.link(draft, database)
        finally:
            draft.unlink()


def restrict(database: Path) -> None:
    """Take all access from others, and give each file the database's group, where we may."""
    for suffix in _SUFFIXES:
        with suppress(OSError):
            adopt(f"{database}{suffix}", database.stat().st_gid)


def adopt(path: str, group: int) -> None:
    found = os.lstat(path)
    if stat.S_ISLNK(found.st_mode) or os.name != "posix":
        return
    if found.st_mode & stat.S_IRWXO:
        os.chmod(path, stat.S_IMODE(found.st_mode) & ~stat.S_IRWXO)
    if found.st_gid != group:
        with suppress(OSError):  # This user is not in that group.
            os.chown(path, -1, group)


def exposed(database: Path) -> list[str]:
    """The files to which others still have access."""
    found = []
    for suffix in _SUFFIXES:
        with suppress(OSError):
            if os.name == "posix" and os.stat(f"{database}{suffix}").st_mode & stat.S_IRWXO:
                found.append(f"{database}{suffix}")
    return found
