"""Has the release store many jobs, and measures how today's code migrates them."""

import argparse
import re
import signal
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support import servers
from tests.support.site import Site
from tests.upgrade import release

SERVERS = {"sqlite": None, "redis": servers.Redis, "postgresql": servers.Postgres}


def redis_mib(server, field):
    return int(re.search(rb"%s:(\d+)" % field, server.command("INFO", "memory"))[1]) / 2**20


def measure(storage, jobs, code):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobs-upgrade-")))
        server = SERVERS[storage] and stack.enter_context(closing(SERVERS[storage]()))
        url = server.url if server else f"sqlite:///{folder}/jobs.db"
        settings = {"broker_url": f"jobs+{url}", "jobs_dispatch_timeout": 60}
        site = stack.enter_context(closing(Site(folder, settings)))
        old, new = release.versions(site, code)
        old.run("store_many", jobs)
        before = storage == "redis" and redis_mib(server, b"used_memory")

        del site.settings["jobs_dispatch_timeout"]  # The migration has to make do with the default.
        new.run("migrate")
        [line] = site.lines("migrated")
        print(
            f"{storage}: {jobs:,} jobs migrated in {line['seconds']:.2f} s; the process had "
            f"{line['before_kib'] / 1024:.0f} MiB before, and {line['peak_kib'] / 1024:.0f} at most",
            flush=True,
        )
        if before:
            peak = redis_mib(server, b"used_memory_peak")
            print(f"  Redis had {before:.0f} MiB before, and {peak:.0f} at most", flush=True)
        assert (found := site.jobs.pending_count()) == jobs, f"{found:,} jobs are left"


def main():
    parser = argparse.ArgumentParser("python -m tests.upgrade", description=__doc__)
    parser.add_argument("storages", nargs="*", help=", ".join(SERVERS))
    parser.add_argument("--jobs", type=int, default=1_000_000)
    options = parser.parse_args()
    if unknown := set(options.storages).difference(SERVERS):
        parser.error(f"no storage {', '.join(unknown)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="jobs-release-") as folder:
        code = release.install(Path(folder))
        for storage in options.storages or SERVERS:
            measure(storage, options.jobs, code)


if __name__ == "__main__":
    main()
