"""A file system of its own for the storage, which can be filled. Mounting one needs root."""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

BYTES = 4 * 2**30


class Disk:
    def __init__(self):
        self.path = Path(tempfile.mkdtemp(prefix="jobs-disk-"))
        self.path.chmod(0o755)
        self.can_fill = self._mount(f"size={BYTES},mode=755", "-t", "tmpfs", "tmpfs")

    def _mount(self, options, *source):
        command = ["mount", "-o", options, *source, self.path]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    @contextmanager
    def full(self):
        while not self._mount(f"remount,size={shutil.disk_usage(self.path).used + 2**20}"):
            pass  # It has grown meanwhile.
        with tempfile.TemporaryFile(dir=self.path, buffering=0) as filler:
            with suppress(OSError):
                while filler.write(bytes(4096)):
                    pass
            try:
                yield
            finally:
                assert self._mount(f"remount,size={BYTES}")

    def close(self):
        if self.can_fill:
            subprocess.run(["umount", "--lazy", self.path], check=True)
        shutil.rmtree(self.path)
