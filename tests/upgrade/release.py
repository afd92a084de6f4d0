"""The last release, installed from git history, and a way to run it in a test's deployment."""

import os
import subprocess

from tests.support.servers import Missing, program
from tests.support.site import ROOT, Site

COMMIT = "b7222cc"
#: Without its own entry points, Celery and kombu would look for today's modules in the release.
METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: celery-jobs\nVersion: 0.1.0\n",
    "entry_points.txt": (
        "[celery.commands]\njobs = celery_jobs.cli.main:jobs\n"
        "[kombu.serializers]\njobs-encrypted = celery_jobs.plugin:SERIALIZER\n"
    ),
}
APP = "tests.upgrade.app"


def install(folder):
    """Put the release's package, docs and examples in `folder`, and return it."""
    parts = ["celery_jobs", "docs", "examples", "README.md"]
    command = [program("git"), "archive", COMMIT, *parts]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        raise Missing(
            f"The release, commit {COMMIT}, is not in this copy's git history; use a full clone "
            f"({archive.stderr.decode().strip()})"
        )
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    (folder / "celery_jobs-0.1.0.dist-info").mkdir()
    for name, text in METADATA.items():
        (folder / "celery_jobs-0.1.0.dist-info" / name).write_text(text)
    return folder


class Version(Site):
    """Starts the processes of one version of the library in `site`, which also ends them."""

    def __init__(self, site, name, code):
        vars(self).update(vars(site))
        self.version, self.code = name, code

    def environment(self, **settings):
        environment = super().environment(**settings, include=[])
        return environment | {
            "PYTHONPATH": os.pathsep.join([str(self.code), environment["PYTHONPATH"]]),
            "UPGRADE_VERSION": self.version,
            "UPGRADE_CODE": str(self.code),
        }

    def worker(self, *options, **settings):
        return super().worker(*options, app=APP, **settings)

    def start(self, function, *arguments):
        """Call a function of `programs` in a new process."""
        code = f"from tests.upgrade import programs; programs.{function}(*{arguments!r})"
        return self.spawn("-c", code)

    def run(self, function, *arguments):
        """As `start`, but wait for it to succeed, and return its output."""
        process = self.start(function, *arguments)
        assert process.popen.wait() == 0, process.logs()
        return process.logs()


def versions(site, release):
    """The release and today's code, in that order."""
    return Version(site, "old", release), Version(site, "new", ROOT)
