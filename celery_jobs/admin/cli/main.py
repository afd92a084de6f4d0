"""The `jobs` command. Every `celery` command imports this, so it loads the rest on first use."""

from typing import Any

import click

lazy from celery_jobs import errors
lazy from celery_jobs.admin.cli import commands
lazy from celery_jobs.admin.cli.output import plain


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(commands.registered)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return commands.registered.get(cmd_name.strip().lower())

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except errors.EXPLAINED as error:
            raise click.ClickException(plain(error)) from None


@click.group(cls=_Commands)
def jobs(**preload_options: Any) -> None:
    """See and manage the jobs of celery_jobs."""
