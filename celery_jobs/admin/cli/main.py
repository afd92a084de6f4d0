"""The `jobs` command. Every `celery` command imports this, so it loads the rest on first use."""

from importlib import import_module
from typing import Any

import click


class _Commands(click.Group):
    def _all(self) -> dict[str, click.Command]:
        return import_module("celery_jobs.admin.cli.commands").group.commands  # type: ignore[no-any-return]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._all())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self._all().get(cmd_name.strip().lower())

    def invoke(self, ctx: click.Context) -> Any:
        from celery_jobs import errors
        from celery_jobs.admin.cli.output import plain

        try:
            return super().invoke(ctx)
        except errors.EXPLAINED as error:
            raise click.ClickException(plain(error)) from None


@click.group(cls=_Commands)
def jobs(**preload_options: Any) -> None:
    """See and manage the jobs of celery_jobs."""
