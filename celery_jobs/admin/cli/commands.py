"""The subcommands of `celery jobs`."""

import json
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from itertools import islice
from typing import Any

import click

from celery_jobs.admin import display, doctor, overview, rekey
from celery_jobs.admin.actions import cancel_one, set_paused
from celery_jobs.admin.cli import output
from celery_jobs.admin.selection import FIELDS, Selection
from celery_jobs.broker import backlog
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Broker, Runtime, find_runtime
from celery_jobs.storage import Record

TABLE_ROWS = 50
Function = Callable[..., None]
group = click.Group()

_HELP = {
    "queue": "The queue.",
    "name": "The job's name; * stands for any text.",
    "error": "The type of the last error, such as TimeoutError.",
    "search": "Part of the queue, the name or the error's type.",
    "state": "ready, scheduled, blocked or running.",
    "older_than": "An age such as 15m, 2h or 7d.",
    "newer_than": "An age such as 15m, 2h or 7d.",
}
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
reveal = click.option("--reveal", is_flag=True, help="Decrypt arguments and error text.")
yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
ids = click.argument("ids", nargs=-1, metavar="[ID]...")
everything = click.option("--all", "everything", is_flag=True, help="All of them.")
limit = click.option(
    "--limit", type=click.IntRange(1), help=f"At most this many [{TABLE_ROWS}; with --json, all]."
)


def command(name: str, *options: Callable[[Function], Function]) -> Callable[[Function], Function]:
    """The function gets the app's runtime first."""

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


def filters(but: str) -> list[Any]:
    return [
        click.option(f"--{field.replace('_', '-')}", help=_HELP[field])
        for field in FIELDS
        if field != but
    ]


FAILED, WAITING = filters("state"), filters("error")


@command("status", as_json)
def status(runtime: Runtime, as_json: bool) -> None:
    """Show each queue's counts, and why its jobs wait."""
    rows = overview.queues(runtime)
    if as_json:
        return output.array(rows)
    if path := runtime.storage_file:
        click.echo(f"Storage: {output.plain(path)}\n")
    for row in rows:
        del row["paused"]
        row["oldest"] = display.duration(row.pop("oldest_seconds"))
        row["waiting_because"] = "; ".join(row.pop("waiting_because"))
    return output.table(rows, "No queues.", 200)


def _listing(
    runtime: Runtime, jobs: Iterable[Record], when: str, limit: int | None, **how: bool
) -> None:
    rows = (display.summary(job, runtime, how["reveal"]) for job in jobs)
    if how["as_json"]:
        return output.array(islice(rows, limit))
    columns = ("id", "name", "queue", *["state", "priority"] * (when != "failed_at"), "attempts")
    output.table(
        (
            {name: row[name] for name in columns}
            | {when.removesuffix("_at"): display.relative(row[when]), "error": row["error"]}
            for row in islice(rows, limit or TABLE_ROWS)
        ),
        "No jobs.",
    )
    return click.echo("There are more; raise --limit.", err=True) if any(rows) else None


@command("pending", *WAITING, limit, reveal, as_json)
def pending(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the jobs that wait in the storage, by priority and then oldest first."""
    _listing(runtime, chosen.unfinished(runtime), "available_at", **how)
    _mention_the_broker(runtime, "are not listed")


@command("failed", *FAILED, limit, reveal, as_json)
def failed(runtime: Runtime, chosen: Selection, **how: Any) -> None:
    """List the failed jobs, newest first."""
    _listing(runtime, chosen.failed(runtime), "failed_at", **how)


def _mention_the_broker(runtime: Runtime, consequence: str) -> int:
    if runtime.broker is Broker.STORAGE:
        return 0
    if waiting := sum(backlog.counts(runtime, runtime.known_queues()).values()):
        click.echo(f"{waiting:,} message(s) wait in the broker, and {consequence}.", err=True)
    return waiting


@command("show", click.argument("id"), reveal, as_json)
def show(runtime: Runtime, id: str, reveal: bool, as_json: bool) -> None:
    """Show one job, with the traceback of each attempt."""
    job = display.details(id, runtime, reveal)
    if as_json:
        return click.echo(json.dumps(job, indent=2))
    errors = job.pop("errors")
    for name, value in job.items():
        if value is not None:
            click.echo(f"{name.replace('_', ' '):13} {output.plain(value)}")
    for number, error in enumerate(errors, 1):
        click.echo(output.plain("\nError {} at {time}: {type}".format(number, **error), "\n"))
        for line in (error["traceback"] or error["message"]).splitlines():
            click.echo(f"  {output.plain(line)}")
    hidden = job["encrypted"] and not reveal
    return click.echo("\nAdd --reveal to decrypt it.", err=True) if hidden else None


def _check_target(ids: Sequence[str], chosen: Selection, everything: bool) -> None:
    if bool(ids) + bool(chosen) + everything != 1:
        raise ConfigurationError("Say which jobs in one way: by id, by filters, or with --all")


def _each(ids: Sequence[str], action: Callable[[str], object], done: str) -> None:
    """An unknown id does not keep the others from being done."""
    unknown = []
    for id in dict.fromkeys(ids):
        try:
            action(id)
            click.echo(f"{done} {output.plain(id.strip())}")
        except JobNotFound as error:
            unknown.append(str(error))
    if unknown:
        raise JobNotFound(". ".join(unknown))


def _confirm(yes: bool, verb: str, jobs: int) -> None:
    if jobs and not yes:
        click.confirm(f"{verb} {jobs:,} job(s) for good?", abort=True, err=True)


@command(
    "retry",
    ids,
    *FAILED,
    everything,
    click.option("--alone", is_flag=True, help="Run members of a failed chord without it."),
)
def retry(
    runtime: Runtime, ids: list[str], chosen: Selection, everything: bool, alone: bool
) -> None:
    """Queue failed jobs again."""
    _check_target(ids, chosen, everything)
    if ids:
        jobs = JobQueue.of(runtime.app)
        return _each(ids, lambda id: jobs.retry_failed(id, alone=alone), "Retried")
    with output.progress("Retrying", chosen.count_failed(runtime)) as advance:
        counts = chosen.retry(runtime, alone, advance)
    output.counts(counts)
    if counts["skipped"]:
        raise click.ClickException("Members of failed chords were skipped; add --alone for those")
    return None


@command("delete", ids, *FAILED, everything, yes)
def delete(
    runtime: Runtime, ids: list[str], chosen: Selection, everything: bool, yes: bool
) -> None:
    """Delete failed jobs."""
    _check_target(ids, chosen, everything)
    chosen = chosen.as_of_now(runtime)
    stored = sum(any(runtime.storage.failed(id=id.strip())) for id in set(ids))
    _confirm(yes, "Delete", total := stored if ids else chosen.count_failed(runtime))
    if ids:
        return _each(ids, JobQueue.of(runtime.app).delete_failed, "Deleted")
    with output.progress("Deleting", total) as advance:
        counts = chosen.delete(runtime, advance) if total else {"deleted": 0}
    return output.counts(counts)


@command("flush", yes)
def flush(runtime: Runtime, yes: bool) -> None:
    """Delete all failed jobs."""
    delete(runtime, [], Selection(), True, yes)


@command("cancel", ids, *WAITING, everything, yes)
def cancel(
    runtime: Runtime, ids: list[str], chosen: Selection, everything: bool, yes: bool
) -> None:
    """Keep waiting jobs from starting."""
    _check_target(ids, chosen, everything)
    if ids:
        return _each(ids, lambda id: cancel_one(runtime, id), "Cancelled")
    chosen = chosen.as_of_now(runtime)
    _confirm(yes, "Cancel", total := sum(1 for _ in chosen.unfinished(runtime)))
    with output.progress("Cancelling", total) as advance:
        counts = chosen.cancel(runtime, advance) if total else {"cancelled": 0}
    _mention_the_broker(runtime, "were not cancelled")
    return output.counts(counts)


@command("pause", click.argument("queue"))
def pause(runtime: Runtime, queue: str) -> None:
    """Start no job of a queue until it is resumed."""
    click.echo(f"Paused {output.plain(set_paused(runtime, queue, True))}")


@command("resume", click.argument("queue"))
def resume(runtime: Runtime, queue: str) -> None:
    """Let a paused queue run again."""
    click.echo(f"Resumed {output.plain(set_paused(runtime, queue, False))}")


@command(
    "process",
    click.option("--limit", default=10, show_default=True, help="At most this many jobs."),
    click.option("--queues", "--queue", "-Q", help="Queue names, with commas between them."),
    click.option("--max-seconds", type=float, help="Start no job after this long."),
    click.option("--force", is_flag=True, help="Open the gates of bulk jobs."),
)
def process(runtime: Runtime, **options: Any) -> None:
    """Run due jobs in this process, then exit."""
    output.counts({"ran": JobQueue.of(runtime.app).process(**options)})


@group.command("keygen")
def keygen() -> None:
    """Print a new key for QUEUE_KEY."""
    click.echo(secrets.token_hex(32))


@command("rekey")
def rekey_all(runtime: Runtime) -> None:
    """Encrypt what is stored again, with the first key of QUEUE_KEY."""
    with output.progress("Reading") as advance:
        counts = rekey.rekey(runtime, advance)
    output.counts(counts)
    if counts["unreadable"]:
        raise click.ClickException("Some items are damaged, or need a key that is not in QUEUE_KEY")
    if held := runtime.broker is not Broker.STORAGE and backlog.held_by_workers(runtime):
        click.echo(f"{held:,} task(s) wait in workers, and may need an old key.", err=True)
    if _mention_the_broker(runtime, "may need an old key") or held or counts["busy"]:
        raise click.ClickException("Keep the old keys for now, and run this again later")


@command("doctor", as_json, click.option("--strict", is_flag=True, help="Fail on warnings too."))
def examine(runtime: Runtime, as_json: bool, strict: bool) -> None:
    """Check the storage, the keys and the workers. Exits with 1 on an error."""
    findings = [finding._asdict() for finding in doctor.examine(runtime)]
    output.array(findings) if as_json else output.table(findings, "", 1000)
    levels = {finding["level"] for finding in findings}
    click.get_current_context().exit(int("error" in levels or (strict and "warning" in levels)))


@command(
    "dashboard",
    click.option("--host", default="127.0.0.1", show_default=True),
    click.option("--port", type=click.IntRange(0, 65535), default=5566, show_default=True),
)
def dashboard(runtime: Runtime, host: str, port: int) -> None:
    """Serve the dashboard, the HTTP API and /metrics."""
    try:
        from celery_jobs.admin.web.server import listen
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The dashboard needs {error.name}; install celery-jobs with its extra [web]"
        ) from None
    token = os.environ.get("JOBS_DASHBOARD_TOKEN")
    made = secrets.token_urlsafe(24)
    server, url = listen(runtime, host.strip(), port, made if token is None else token)
    if token is None:
        click.echo(f"JOBS_DASHBOARD_TOKEN is not set, so the token is {made}")
    click.echo(f"The dashboard is at {url}")
    server.run()
