"""The options that subcommands share, and the decorator that registers a subcommand."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from celery_jobs.admin.selection import FIELDS, Selection
from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import find_runtime

TABLE_ROWS = 50
Function = Callable[..., None]
group = click.Group()

_HELP = {
    "queue": "The queue.",
    "name": "The job's name; * stands for any text.",
    "error": "The type of the last error, such as TimeoutError.",
    "search": "Part of an id, a name, a queue, an argument or an error.",
    "batch": "The id of a batch.",
    "state": "ready, scheduled, blocked or running; in history, completed, cancelled or expired.",
    "older_than": "An age such as 15m, 2h or 7d.",
    "newer_than": "An age such as 15m, 2h or 7d.",
}
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reveal = click.option("--reveal", is_flag=True, help="Decrypt arguments, results, logs and errors.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
ids = click.argument("ids", nargs=-1, metavar="[ID]...")
keys = click.option(
    "--key", "keys", multiple=True, metavar="KEY", help="Exactly this job. It can be repeated."
)
everything = click.option("--all", "everything", is_flag=True, help="All of them.")
limit = click.option(
    "--limit", type=click.IntRange(1), help=f"At most this many [{TABLE_ROWS}; with --json, all]."
)


def command(name: str, *options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    """Register a subcommand. It gets the app's runtime, and its filters as `chosen`."""

    def register(function: Function) -> Function:
        @wraps(function)
        def run(**values: Any) -> None:
            app = click.get_current_context().obj.app
            if (runtime := find_runtime(app)) is None:
                raise ConfigurationError(
                    "This needs an app that calls celery_jobs.install(app); name it, as in "
                    f"celery -A myproject jobs {name}"
                )
            app.loader.import_default_modules()
            if "search" in values:
                given = {field: values.pop(field, None) for field in FIELDS}
                values["chosen"] = Selection.parse(**given)
            function(runtime, **values)

        decorated: Function = run
        for option in reversed(options):
            decorated = option(decorated)
        group.command(name)(decorated)
        return function

    return register


def filters(*but: str) -> list[Any]:
    return [
        click.option(f"--{field.replace('_', '-')}", help=_HELP[field])
        for field in FIELDS
        if field not in but
    ]


FAILED, WAITING = filters("state"), filters("error")
RUNNING = filters("state", "error")
