"""Keeps the database's files to their owner and their group.

Nothing here opens a file that SQLite may have open: closing it would drop this process's locks.
"""

import os
import secrets
import stat
from pathlib import Path

from celery_jobs.storage.sql.interrupts import ignore_os_errors

_SUFFIXES = ("", "-wal", "-shm", "-wake", "-lock")


def create(database: Path) -> None:
    """Make the empty file, if there is none. SQLite would let everyone read it."""
    if database.exists():
        return
    draft = Path(f"{database}-{secrets.token_hex(8)}")
    # Another process may come first. Any other problem is SQLite's to report.
    with ignore_os_errors:
        draft.touch(0o660, exist_ok=False)
        try:
            _share(draft)
            os.link(draft, database)
        finally:
            draft.unlink()


def _share(file: Path) -> None:
    """Let a group that may write to the folder dispatch too, which the usual umask would deny."""
    folder = file.parent.stat()
    is_shared = folder.st_mode & stat.S_IWGRP and not folder.st_mode & stat.S_ISVTX
    if is_shared and file.stat().st_mode & stat.S_IRGRP:
        adopt(str(file), folder.st_gid)
        if file.stat().st_gid == folder.st_gid:
            file.chmod(0o660)


def restrict(database: Path) -> None:
    """Take all access from others, and give each file the database's group, where we may."""
    for suffix in _SUFFIXES:
        with ignore_os_errors:
            adopt(f"{database}{suffix}", database.stat().st_gid)


def adopt(path: str, group: int) -> None:
    found = os.lstat(path)
    if stat.S_ISLNK(found.st_mode) or os.name != "posix":
        return
    if found.st_mode & stat.S_IRWXO:
        os.chmod(path, stat.S_IMODE(found.st_mode) & ~stat.S_IRWXO)
    if found.st_gid != group:
        with ignore_os_errors:  # This user is not in that group.
            os.chown(path, -1, group)


def exposed(database: Path) -> list[str]:
    """The files to which others still have access."""
    found = []
    for suffix in _SUFFIXES:
        with ignore_os_errors:
            if os.name == "posix" and os.stat(f"{database}{suffix}").st_mode & stat.S_IRWXO:
                found.append(f"{database}{suffix}")
    return found
