"""The example web apps, under the kinds of server that people run them in."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.processes import Process
from tests.support.servers import free_port
from tests.support.site import KEY_A, ROOT

SERVERS = {
    "django, forking with threads": "gunicorn django_shop:application --preload -w 2 --threads 4 -b {}:{}",
    "flask, gevent": "gunicorn flask_shop:web -k gevent -b {}:{}",
    "fastapi": "uvicorn fastapi_shop:web --host {} --port {}",
}


@pytest.mark.parametrize("server", SERVERS)
def test_handlers_dispatch_side_by_side(each_storage, server):
    site, port = each_storage, free_port()
    site.environment = lambda: {
        **os.environ,
        "PYTHONPATH": str(ROOT / "examples/web"),
        "BROKER_URL": site.own_url,
        "QUEUE_KEY": KEY_A,
    }
    command = SERVERS[server].format("127.0.0.1", port).split()
    site.spawn("-m", *command, kind=Process)
    site.spawn("-m", "celery", "-A", command[1].partition(":")[0], "worker", "-c", "2")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as client:

        def is_up():
            with suppress(httpx.TransportError):
                return client.get("/jobs/none").status_code == 200

        def sign_up(n):
            id = client.post("/signup", params={"email": f"{n}@example.com"}).json()["id"]
            return site.until(lambda: client.get(f"/jobs/{id}").json()["result"])

        site.until(is_up)
        with ThreadPoolExecutor(12) as visitors:
            assert list(visitors.map(sign_up, range(36))) == [
                f"Welcome, {n}@example.com" for n in range(36)
            ]
