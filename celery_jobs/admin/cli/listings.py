"""The subcommands of `celery jobs` that show jobs."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import click

from celery_jobs.admin import display
from celery_jobs.admin.cli import output
from celery_jobs.admin.cli.options import (
    FAILED,
    RUNNING,
    TABLE_ROWS,
    WAITING,
    as_json,
    command,
    limit,
    reveal,
)
from celery_jobs.admin.details import details
from celery_jobs.admin.selection import Found, Scan, Selection
from celery_jobs.broker import backlog
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.target import Target

#: The headings that are not a field of a job's summary, each with that field.
_FIELD_OF = {"ran": "run_seconds", "waited": "wait_seconds"} | {
    name: f"{name}_at" for name in ("available", "failed", "started", "finished")
}


def with_progress[T](scan: Scan, found: Found[T]) -> Iterator[T]:
    """The matches. On a terminal, a line says meanwhile how many jobs have been looked at."""
    with output.counter("Looked at") as show:
        for job in found:
            if job is None:
                show(scan.looked_at)
            else:
                yield job


def mention_unread(scan: Scan) -> None:
    if scan.search and scan.search.unread:
        click.echo(f"{display.unread(scan.search.unread)}.", err=True)


def _list(
    runtime: Runtime,
    chosen: Selection,
    which: str,
    columns: str,
    limit: int | None,
    id: str | None = None,
    **how: bool,
) -> None:
    found = (scan := Scan(runtime, chosen)).find(which, id)
    rows = (display.summary(job, scan.listing, how["reveal"]) for job in with_progress(scan, found))
    if how["as_json"]:
        output.array(islice(rows, limit))
    else:
        shown = list(islice(rows, most := limit or TABLE_ROWS))
        rows.close()  # So that the line of progress is cleared.
        names = ["key", "id", "name", "queue", *columns.split()]
        output.table(
            ({name: _cell(row, name, scan.now) for name in names} for row in shown), "No jobs."
        )
        if len(shown) == most:
            click.echo("There may be more; raise --limit.", err=True)
    mention_unread(scan)


def _cell(row: dict[str, Any], heading: str, now: float) -> Any:
    value = row[field := _FIELD_OF.get(heading, heading)]
    if field.endswith("_at"):
        return display.relative(value, now)
    if field == "key":  # As text, or it would get thousands separators.
        return str(value or "")
    if field == "progress":
        return display.progress(value)
    return display.duration(value) if field.endswith("seconds") else value


@command("pending", *WAITING, limit, reveal, as_json)
def pending(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the jobs that wait in the storage, by priority and then oldest first."""
    _list(runtime, chosen, "pending", "state priority attempts available error", **how)
    mention_the_broker(runtime, "are not listed")


@command("running", *RUNNING, limit, reveal, as_json)
def running(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the jobs that have started, the longest running first."""
    _list(runtime, chosen, "running", "worker started progress", **how)


@command("failed", *FAILED, limit, reveal, as_json)
def failed(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the failed jobs, newest first."""
    _list(runtime, chosen, "failed", "attempts failed error", **how)


@command(
    "history", click.option("--id", help="The whole task id."), *WAITING, limit, reveal, as_json
)
def history(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the jobs that completed, were cancelled or expired, newest first."""
    _list(runtime, chosen, "history", "state attempts worker waited ran finished", **how)
    if not runtime.settings.history:
        click.echo("jobs_history is 0, so none is kept.", err=True)
    elif chosen.search and not runtime.settings.keeps_arguments:
        click.echo("History has no arguments to search; see jobs_history_payloads.", err=True)


def mention_the_broker(runtime: Runtime, consequence: str) -> int:
    """Warn of messages in a stock broker, such as plain tasks, and return how many there are."""
    if runtime.broker is Broker.STORAGE:
        return 0
    if waiting := sum(backlog.counts(runtime, runtime.known_queues()).values()):
        click.echo(f"{waiting:,} message(s) wait in the broker, and {consequence}.", err=True)
    return waiting


@command(
    "show",
    click.argument("id", required=False),
    click.option("--key", metavar="KEY", help="Exactly this job."),
    reveal,
    as_json,
)
def show(runtime: Runtime, id: str | None, key: str | None, reveal: bool, as_json: bool) -> None:
    """Show one job, with the traceback and the log of each attempt."""
    job = details(Target.parse(id, key), runtime, reveal)
    if as_json:
        click.echo(json.dumps(job, indent=2))
        return
    errors, others, logs = job.pop("errors"), job.pop("other_keys"), job.pop("logs")
    job |= {"progress": display.progress(job["progress"]), "children": " ".join(job["children"])}
    for name, value in job.items():
        if value not in (None, "") and value is not False:
            click.echo(f"{name.replace('_', ' '):13} {output.plain(value)}")
    for number, error in enumerate(errors, 1):
        where = f" on {error['worker']}" if error["worker"] else ""
        heading = f"Error {number} at {error['time']}{where}: {error['type']}"
        _section(heading, error["traceback"] or error["message"])
        if error["logs"]:
            _section(f"Log before error {number}", error["logs"])
    if logs:
        _section("Log", logs)
    if others:
        latest = "" if key else ", and this is the latest"
        listed = ", ".join(map(str, others[-TABLE_ROWS:]))
        click.echo(f"\n{len(others) + 1:,} jobs share this id{latest}. Other keys: {listed}")
    if job["encrypted"] and not reveal:
        click.echo("\nAdd --reveal to decrypt it.", err=True)


def _section(heading: str, text: str) -> None:
    click.echo(f"\n{output.plain(heading)}")
    for line in text.rstrip("\n").split("\n"):
        click.echo(f"  {output.plain(line)}")
