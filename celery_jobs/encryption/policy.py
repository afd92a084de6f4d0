"""Which tasks are encrypted."""

from collections.abc import Container, Iterator, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from celery_jobs.encryption.formats import INERT
from celery_jobs.encryption.keys import Keyring
from celery_jobs.errors import ConfigurationError

#: Celery's own tasks (chunks, map, chord_unlock) carry the arguments and results of others.
BUILT_IN_PREFIX = "celery."
_CONTAINERS = ("chain", "group", "chord")


class Policy:
    def __init__(self, keyring: Keyring, mode: str, patterns: Mapping[str, bool]) -> None:
        self.keyring = keyring
        self.writes = bool(keyring) and mode != "read"
        self.requires = bool(keyring) and mode == "require"
        #: Whether some tasks are sent in clear.
        self.has_exceptions = not all(patterns.values())
        # The most specific first: a full name, then the longest pattern, then True.
        self._patterns = sorted(patterns.items(), key=lambda p: ("*" in p[0], -len(p[0]), not p[1]))

    def _listed(self, name: str) -> bool | None:
        return next((on for pattern, on in self._patterns if fnmatchcase(name, pattern)), None)

    def covers(self, name: str) -> bool:
        """Whether this task is encrypted whenever anything is."""
        return (
            not self._patterns
            or name.startswith(BUILT_IN_PREFIX)
            or self._listed(name) is not False
        )

    def in_clear(self, accept: Set[str]) -> Set[str]:
        """Which of the accepted formats may be read where they did not come encrypted."""
        return accept & INERT if self.requires else accept

    def secret_step(self, canvas: Any, registered: Container[str]) -> str | None:
        """An encrypted task that is named anywhere in a canvas from outside, however malformed."""
        waiting = [canvas]
        while waiting:
            if isinstance(node := waiting.pop(), list | tuple):
                waiting += node
            elif isinstance(node, dict):
                waiting += node.values()
                name, kind = node.get("task"), node.get("subtask_type")
                if kind in _CONTAINERS or not isinstance(name, str):
                    name = None
                if kind and kind not in _CONTAINERS:  # Celery puts a built-in task in its place.
                    return f"{BUILT_IN_PREFIX}{kind}"
                if name and self.covers(name) and (name in registered or self._listed(name)):
                    return str(name)
        return None

    def check(self, name: str, embed: Mapping[str, Any], registered: Container[str]) -> None:
        """Refuse a message whose receiver may lack the key, or that would expose a secret."""
        chain = list(reversed(embed.get("chain") or ()))
        links = {**embed, "link": embed.get("callbacks"), "link_error": embed.get("errbacks")}
        head = {"task": name, "options": {**links, "chain": None}}
        self._check_steps([head, *chain], None, registered)

    def _check_steps(
        self, steps: list[Any], giver: str | None, registered: Container[str]
    ) -> str | None:
        """Check steps that run in order. `giver` is an encrypted task whose result the first step
        receives; the return value is such a task for whatever follows the last."""
        carrier = None
        for step in steps:
            if carrier and (secret := next(filter(self.covers, _names(step)), None)):
                raise _exposure(carrier, f"carry the arguments of {secret}")
            giver = self._check_step(step, giver, registered)
            carrier = carrier or next((n for n in _names(step, False) if not self.covers(n)), None)
        return giver

    def _check_step(self, step: Any, giver: str | None, registered: Container[str]) -> str | None:
        kind, options = step.get("subtask_type"), step.get("options") or {}
        if step.get("immutable"):
            giver = None
        if kind == "chain":
            giver = self._check_steps(_members(step), giver, registered)
        elif kind in ("group", "chord"):
            body = [step["kwargs"]["body"]] if step["kwargs"].get("body") else []
            ends = [self._check_steps([one, *body], giver, registered) for one in _members(step)]
            giver = next(filter(None, ends), None)
        else:
            name = step["task"]
            if name not in registered and self._listed(name) is None:
                raise ConfigurationError(
                    f"QUEUE_KEY is set, and this app has no task {name!r}: its worker may lack the "
                    f"key and discard it. Import the task, or set jobs_encrypt_tasks = "
                    f"{{{name!r}: True}} (False sends it in clear)"
                )
            if giver and not self.covers(name):
                raise _exposure(name, f"receive the result of {giver}", "make it immutable (.si), ")
            giver = name if self.covers(name) else None
        for option, follower in _followers(options):
            if not giver and (secret := next(filter(self.covers, _names(follower)), None)):
                raise _exposure(step["task"], f"carry the arguments of {secret}")
            self._check_step(follower, None if option == "link_error" else giver, registered)
        return giver


def _exposure(name: str, deed: str, fix: str = "") -> ConfigurationError:
    return ConfigurationError(
        f"{name} is sent in clear (jobs_encrypt_tasks), but would {deed}, which is encrypted; "
        f"{fix}encrypt both, or dispatch them separately"
    )


def _listify(value: Any) -> list[Any]:
    return [value] if isinstance(value, dict) else list(value or ())


def _members(step: Any) -> list[Any]:
    kwargs = step["kwargs"]
    return _listify(kwargs.get("tasks") or kwargs.get("header"))


def _followers(options: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for option in ("link", "link_error", "chord", "chain"):
        yield from ((option, follower) for follower in _listify(options.get(option)))


def _names(step: Any, followers: bool = True) -> Iterator[str]:
    """The names of the tasks in a signature of any shape."""
    if step.get("subtask_type") in _CONTAINERS:
        for member in _members(step) + _listify(step["kwargs"].get("body")):
            yield from _names(member, followers)
    else:
        yield step["task"]
    if followers:
        for _, follower in _followers(step.get("options") or {}):
            yield from _names(follower)
