"""The subcommands of `celery jobs`."""

import json
import os
import secrets
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import click

from celery_jobs.admin import display, doctor, overview, rekey
from celery_jobs.admin.actions import PAST_TENSE, Plan, set_paused
from celery_jobs.admin.cli import output
from celery_jobs.admin.cli.options import (
    FAILED,
    TABLE_ROWS,
    WAITING,
    as_json,
    command,
    everything,
    group,
    ids,
    keys,
    limit,
    reveal,
    yes,
)
from celery_jobs.admin.selection import Selection
from celery_jobs.broker import backlog
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Broker, Runtime
from celery_jobs.storage import Record
from celery_jobs.target import Target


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
            {"key": str(row["key"])}  # As text, or it would get thousands separators.
            | {name: row[name] for name in columns}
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
    """Show one job, with the traceback of each attempt."""
    job = display.details(Target.parse(id, key), runtime, reveal)
    if as_json:
        return click.echo(json.dumps(job, indent=2))
    errors, others = job.pop("errors"), job.pop("other_keys")
    for name, value in job.items():
        if value is not None:
            click.echo(f"{name.replace('_', ' '):13} {output.plain(value)}")
    for number, error in enumerate(errors, 1):
        click.echo(output.plain("\nError {} at {time}: {type}".format(number, **error), "\n"))
        for line in (error["traceback"] or error["message"]).splitlines():
            click.echo(f"  {output.plain(line)}")
    if others:
        latest = "" if key else ", and this is the latest"
        listed = ", ".join(map(str, others[-TABLE_ROWS:]))
        click.echo(f"\n{len(others) + 1:,} jobs share this id{latest}. Other keys: {listed}")
    hidden = job["encrypted"] and not reveal
    return click.echo("\nAdd --reveal to decrypt it.", err=True) if hidden else None


def _targets(
    ids: Sequence[str], keys: Sequence[str], chosen: Selection, everything: bool
) -> list[Target]:
    """Return the jobs that are named one by one: none, if filters or --all select them."""
    if bool(ids or keys) + bool(chosen) + everything != 1 or (keys and len(ids) > 1):
        raise ConfigurationError(
            "Say which jobs in one way: by id, with --key, by filters, or with --all"
        )
    named = [Target.parse(ids[0] if ids else None, key) for key in keys]
    return list(dict.fromkeys(named or [Target.parse(id, None) for id in ids]))


def _act_on_each(
    runtime: Runtime, action: str, targets: list[Target], *, alone: bool = False, yes: bool = True
) -> None:
    """Apply the action to the targets that exist, and then report those that do not."""
    plans, unknown = [], []
    for target in targets:
        try:
            plans.append(plan := Plan.make(runtime, action, target))
            if plan.note:
                click.echo(output.plain(plan.note))
        except JobNotFound as error:
            unknown.append(str(error))
    _confirm(yes, action.title(), sum(len(plan.jobs) for plan in plans))
    for plan in plans:
        try:
            plan.apply(alone)
            for job in plan.jobs:
                click.echo(f"{PAST_TENSE[action].title()} {output.plain(job.id)} (key {job.key})")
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
    keys,
    *FAILED,
    everything,
    click.option("--alone", is_flag=True, help="Run members of a failed chord without it."),
)
def retry(
    runtime: Runtime,
    ids: list[str],
    keys: list[str],
    chosen: Selection,
    everything: bool,
    alone: bool,
) -> None:
    """Queue failed jobs again."""
    if targets := _targets(ids, keys, chosen, everything):
        return _act_on_each(runtime, "retry", targets, alone=alone)
    with output.progress("Retrying", chosen.count_failed(runtime)) as advance:
        counts = chosen.retry(runtime, alone, advance)
    output.counts(counts)
    if counts["skipped"]:
        raise click.ClickException("Members of failed chords were skipped; add --alone for those")
    return None


@command("delete", ids, keys, *FAILED, everything, yes)
def delete(
    runtime: Runtime,
    ids: list[str],
    keys: list[str],
    chosen: Selection,
    everything: bool,
    yes: bool,
) -> None:
    """Delete failed jobs."""
    if targets := _targets(ids, keys, chosen, everything):
        return _act_on_each(runtime, "delete", targets, yes=yes)
    chosen = chosen.as_of_now(runtime)
    _confirm(yes, "Delete", total := chosen.count_failed(runtime))
    with output.progress("Deleting", total) as advance:
        counts = chosen.delete(runtime, advance) if total else {"deleted": 0}
    return output.counts(counts)


@command("flush", yes)
def flush(runtime: Runtime, yes: bool) -> None:
    """Delete all failed jobs."""
    delete(runtime, [], [], Selection(), True, yes)


@command("cancel", ids, keys, *WAITING, everything, yes)
def cancel(
    runtime: Runtime,
    ids: list[str],
    keys: list[str],
    chosen: Selection,
    everything: bool,
    yes: bool,
) -> None:
    """Keep waiting jobs from starting."""
    if targets := _targets(ids, keys, chosen, everything):
        return _act_on_each(runtime, "cancel", targets)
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


#: Each subcommand, by name.
registered = group.commands
