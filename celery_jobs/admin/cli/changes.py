"""The subcommands of `celery jobs` that change jobs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from celery_jobs.admin import display, plans
from celery_jobs.admin.cli import listings, output
from celery_jobs.admin.cli.options import FAILED, WAITING, command, everything, ids, keys, yes
from celery_jobs.admin.plans import PAST_TENSE, Plan
from celery_jobs.admin.selection import Scan, Selection
from celery_jobs.errors import ConfigurationError, JobNotFound
from celery_jobs.runtime import Runtime
from celery_jobs.target import Target

#: A confirmation names at most this many kinds of job.
NAMES = 5


def _act(
    runtime: Runtime,
    action: str,
    chosen: Selection,
    ids: Sequence[str] = (),
    keys: Sequence[str] = (),
    everything: bool = False,
    yes: bool = True,
    **options: bool,
) -> None:
    if bool(ids or keys) + bool(chosen) + everything != 1 or (keys and len(ids) > 1):
        raise ConfigurationError(
            "Say which jobs in one way: by id, with --key, by filters, or with --all"
        )
    if ids or keys:
        named = [Target.parse(ids[0] if ids else None, key) for key in keys]
        targets = dict.fromkeys(named or [Target.parse(id, None) for id in ids])
        _act_on_each(runtime, action, list(targets), yes or action == "cancel", options)
    else:
        _act_on_selection(Scan(runtime, chosen), action, yes, options)


def _act_on_each(
    runtime: Runtime, action: str, targets: list[Target], yes: bool, options: dict[str, bool]
) -> None:
    """Apply the action to the targets that exist, and then report those that do not."""
    found, unknown = [], []
    for target in targets:
        try:
            found.append(plan := Plan.of_target(runtime, action, target))
            if plan.note:
                click.echo(output.plain(plan.note))
        except JobNotFound as error:
            unknown.append(str(error))
    _confirm(yes, action, sum((Counter(plan.names) for plan in found), Counter()))
    for plan in found:
        report, done = plan.apply(runtime, int, **options), PAST_TENSE[action]
        keys = ", ".join(str(key) for page in plan.keys for key in page)
        job = output.plain(plan.id) + (f" (key {keys})" if keys else "")
        if report.keys() == {done}:
            click.echo(f"{done.title()} {job}")
        elif report.get("gone") == plan.count:
            unknown.append(f"{job} has ended or changed in the meantime")
        else:
            click.echo(f"{job}: {display.report(report)}")
            _suggest(report, options)
    if unknown:
        raise JobNotFound(". ".join(unknown))


def _act_on_selection(scan: Scan, action: str, yes: bool, options: dict[str, bool]) -> None:
    found = listings.with_progress(scan, plans.candidates(scan, action))
    plan = Plan.of_selection(scan, action, found)
    listings.mention_unread(scan)
    _confirm(yes, action, Counter(plan.names))
    with output.progress("Working", plan.count) as advance:
        report = plan.apply(scan.runtime, advance, **options)
    if action == "cancel":
        listings.mention_the_broker(scan.runtime, "were not cancelled")
    click.echo(display.report(report))
    _suggest(report, options)


def _confirm(yes: bool, action: str, names: Counter[str]) -> None:
    if names and not yes:
        kinds = [f"{jobs:,} {output.plain(name)}" for name, jobs in names.most_common(NAMES)]
        listed = ", ".join(kinds + ["and others"] * (len(names) > NAMES))
        question = f"{action.title()} {names.total():,} job(s) for good ({listed})?"
        click.confirm(question, abort=True, err=True)


def _suggest(report: plans.Report, options: dict[str, bool]) -> None:
    if "skipped" in report:
        raise click.ClickException("Members of failed chords were skipped; add --alone for those")
    if "running" in report and options.get("stop"):
        raise click.ClickException(display.CANNOT_STOP)
    if "running" in report:
        click.echo("Add --terminate to stop running jobs.", err=True)


@command(
    "retry",
    ids,
    keys,
    *FAILED,
    everything,
    click.option("--alone", is_flag=True, help="Run members of a failed chord without it."),
)
def retry(runtime: Runtime, **which: Any) -> None:
    """Queue failed jobs again."""
    _act(runtime, "retry", **which)


@command("delete", ids, keys, *FAILED, everything, yes)
def delete(runtime: Runtime, **which: Any) -> None:
    """Delete failed jobs."""
    _act(runtime, "delete", **which)


@command("flush", yes)
def flush(runtime: Runtime, yes: bool) -> None:
    """Delete all failed jobs."""
    _act(runtime, "delete", Selection(), everything=True, yes=yes)


@command(
    "cancel",
    ids,
    keys,
    *WAITING,
    everything,
    yes,
    click.option("--terminate", "stop", is_flag=True, help="Also stop those that are running."),
)
def cancel(runtime: Runtime, **which: Any) -> None:
    """Keep jobs from starting, or from being tried again."""
    _act(runtime, "cancel", **which)


@command("run-now", ids, keys, *WAITING, everything)
def run_now(runtime: Runtime, **which: Any) -> None:
    """Make jobs due that are delayed, or wait to be retried."""
    _act(runtime, "run-now", **which)
