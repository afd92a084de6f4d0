"""The subcommands of `celery jobs` that are about queues, keys and the whole deployment."""

import os
import secrets
from typing import Any

import click

from celery_jobs.admin import display, doctor, overview, rekey
from celery_jobs.admin.actions import set_paused
from celery_jobs.admin.cli import changes, listings, output  # noqa: F401  (they register theirs)
from celery_jobs.admin.cli.options import as_json, command, group
from celery_jobs.broker import backlog
from celery_jobs.errors import ConfigurationError
from celery_jobs.queue import JobQueue
from celery_jobs.runtime import Broker, Runtime


@command("status", as_json)
def status(runtime: Runtime, as_json: bool) -> None:
    """Show each queue's counts, and why its jobs wait."""
    rows = overview.queues(runtime)
    if as_json:
        output.array(rows)
        return
    if path := runtime.storage_file:
        click.echo(f"Storage: {output.plain(path)}\n")
    for row in rows:
        del row["paused"]
        if runtime.broker is Broker.STORAGE:
            del row["in_broker"]
        row["oldest"] = display.duration(row.pop("oldest_seconds"))
        row["waiting_because"] = "; ".join(row.pop("waiting_because"))
    output.table(rows, "No queues.", 200)
    for worker in overview.workers(runtime):
        if worker["lost"]:
            seen = display.relative(worker["seen_at"], runtime.storage.now())
            click.echo(f"The worker {output.plain(worker['name'])} is lost; it was seen {seen}.")


@command("pause", click.argument("queue"))
def pause(runtime: Runtime, queue: str) -> None:
    """Start no job of a queue until it is resumed."""
    click.echo(f"Paused {output.plain(set_paused(runtime, queue, True))}")
    if runtime.broker is not Broker.STORAGE:
        click.echo("Plain tasks come over the broker, and still run.", err=True)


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
    if listings.mention_the_broker(runtime, "may need an old key") or held or counts["busy"]:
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
