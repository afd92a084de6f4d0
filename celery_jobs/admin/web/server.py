"""Serves the dashboard on its own."""

from typing import Any

from waitress.server import create_server

from celery_jobs.admin.web import api, app
from celery_jobs.errors import ConfigurationError
from celery_jobs.runtime import Runtime


def listen(runtime: Runtime, host: str, port: int, token: str) -> tuple[Any, str]:
    """A server that is bound but not yet running, and its address."""
    web = app.create(runtime, token)
    try:
        server: Any = create_server(
            web,
            host=host,
            port=port,
            threads=api.MAX_STREAMS + 8,
            clear_untrusted_proxy_headers=False,  # Only `access` reads them.
            max_request_body_size=app.MAX_REQUEST_BYTES,
        )
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"Cannot listen on {host}, port {port} ({error}); choose another --host or --port"
        ) from None
    bound = getattr(server, "effective_port", port)
    return server, f"http://{f'[{host}]' if ':' in host else host}:{bound}/"
