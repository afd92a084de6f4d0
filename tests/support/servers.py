"""Private Redis, PostgreSQL and RabbitMQ servers on loopback, for tests and benchmarks."""

import glob
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from tests.support.processes import Process, until


class Missing(Exception):
    """A server's program is not installed."""


def program(name, *patterns):
    found = [path for pattern in patterns for path in sorted(glob.glob(f"{pattern}/{name}"))]
    if path := (found[-1] if found else shutil.which(name)):
        return path
    raise Missing(f"{name} is not installed (.ci/run lists the Debian packages)")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def unprivileged():
    """PostgreSQL and PgBouncer refuse to run as root."""
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid} if os.geteuid() == 0 else {}


class Server:
    host = "127.0.0.1"
    stop_signal = signal.SIGTERM

    def __init__(self, parent=None, **owner):
        self.folder = Path(tempfile.mkdtemp(prefix="jobs-server-", dir=parent))
        self.port, self.owner = free_port(), owner
        if owner:
            os.chown(self.folder, owner["user"], owner["group"])

    def launch(self, command, environment=None):
        log = self.folder / "server.log"
        self.process = Process(command, log, environment, cwd=self.folder, **self.owner)
        try:
            self.wait()
        except BaseException:
            self.close()
            raise

    def wait(self):
        def answers():
            assert self.process.alive, self.process.logs()
            with suppress(Exception):
                return self.probe()

        until(answers, 120, self.process.logs)

    def probe(self):
        socket.create_connection((self.host, self.port), 1).close()
        return True

    def send(self, number):
        """Signal all its processes: PostgreSQL's are each in a process group of their own."""
        with suppress(psutil.NoSuchProcess):
            main = psutil.Process(self.process.pid)
            for process in [main, *main.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

    def stop(self):
        if self.process.alive:
            self.send(signal.SIGCONT)
            self.process.stop(self.stop_signal)

    def start(self):
        if not self.process.alive:
            self.process.start()
        self.send(signal.SIGCONT)
        self.wait()

    def close(self):
        try:
            self.stop()
        finally:
            self.process.kill()
            shutil.rmtree(self.folder, ignore_errors=True)


class Redis(Server):
    def __init__(self, *options, binary="redis-server", parent=None):
        path = program(binary)
        super().__init__(parent)
        self.url = f"redis://{self.host}:{self.port}/0"
        listen = ["--bind", self.host, "--port", str(self.port)]
        self.launch([path, *listen, "--save", "", "--appendonly", "yes", *options])

    def probe(self):
        with socket.create_connection((self.host, self.port), 1) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))

    def command(self, *words):
        """The reply as the server gave it."""
        import redis

        connection = redis.Connection(host=self.host, port=self.port, protocol=2)
        try:
            connection.send_command(*words)
            return connection.read_response()
        finally:
            connection.disconnect()


class Sentinel(Redis):
    def __init__(self, master, patience=1000):
        path = program("redis-server")
        Server.__init__(self)
        (self.folder / "sentinel.conf").write_text(
            f"bind {self.host}\nport {self.port}\n"
            f"sentinel monitor main {master.host} {master.port} 1\n"
            f"sentinel down-after-milliseconds main {patience}\n"
            "sentinel failover-timeout main 3000\n"
        )
        self.launch([path, "sentinel.conf", "--sentinel"])


class ReplicatedRedis:
    """A master, a replica and a Sentinel that fails over only when it is told to."""

    def __init__(self, parent=None):
        options = "--repl-diskless-sync-delay", "0"
        self.master, self.replica = (Redis(*options, parent=parent) for _ in range(2))
        self.start()
        self.sentinel = Sentinel(self.master, patience=60_000)
        self.url = f"sentinel://{self.sentinel.host}:{self.sentinel.port}"

    def send(self, number):
        self.master.send(number)

    def stop(self):
        self.master.stop()

    def start(self):
        for server in (self.master, self.replica):
            server.start()
        self.replica.command("REPLICAOF", self.master.host, self.master.port)
        until(lambda: b"master_link_status:up" in self.replica.command("INFO", "replication"), 60)

    def recover_from_full_disk(self):
        """A replica of Redis 7.0 panics, and an append-only file that was cut short is unreadable."""
        import redis

        self.replica.process.kill()
        shutil.rmtree(self.replica.folder / "appendonlydir")
        self.start()

        def is_done(server):
            state = server.command("INFO", "persistence")
            return b"aof_rewrite_in_progress:0" in state and b"aof_rewrite_scheduled:0" in state

        for server in (self.master, self.replica):
            until(partial(is_done, server))
            with suppress(redis.ResponseError):  # It has just begun one itself.
                server.command("BGREWRITEAOF")
            until(partial(is_done, server))

    def fail_over(self, crash=False):
        """Unless it has crashed, the old master goes on taking writes for a while."""

        def has_switched():
            port = self.sentinel.command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1]
            if int(port) == self.master.port:
                with suppress(redis.ResponseError):  # It has begun, or the replica is not yet fit.
                    self.sentinel.command("SENTINEL", "FAILOVER", "main")
            return int(port) == self.replica.port

        import redis

        if crash:
            self.master.process.kill()
        until(has_switched, 60)
        self.master, self.replica = self.replica, self.master
        time.sleep(1)
        self.start()
        self.replica.command("CLIENT", "KILL", "TYPE", "normal")  # As the Sentinel would.
        self.replica.command("CLIENT", "KILL", "TYPE", "pubsub")

    def close(self):
        for server in (self.sentinel, self.replica, self.master):
            server.process.kill()  # A replica that is writing its first file refuses to stop.
            server.close()


class Postgres(Server):
    stop_signal = signal.SIGINT

    def __init__(self, *options, parent=None):
        initdb = program("initdb", "/usr/lib/postgresql/*/bin")
        super().__init__(parent, **unprivileged())
        self.url = f"postgresql://jobs@{self.host}:{self.port}/postgres"
        create = [initdb, "-D", "data", "-U", "jobs", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(create, cwd=self.folder, check=True, capture_output=True, **self.owner)
        listen = ["-h", self.host, "-p", str(self.port), "-k", ""]
        self.launch([str(Path(initdb).with_name("postgres")), "-D", "data", *listen, *options])

    def probe(self):
        import psycopg

        psycopg.connect(self.url, connect_timeout=2).close()
        return True


class PgBouncer(Server):
    """A pooler that gives each transaction whichever server connection is free."""

    def __init__(self, host, port):
        path = program("pgbouncer", "/usr/sbin")
        super().__init__(**unprivileged())
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={host} port={port} user=jobs\n[pgbouncer]\n"
            f"listen_addr = {self.host}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 3\n"
        )
        self.launch([path, "pgbouncer.ini"])


class RabbitMQ(Server):
    def __init__(self, settings=""):
        # Debian's wrapper in /usr/sbin would switch to the system's own user and folders.
        path = program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        epmd = program("epmd")
        super().__init__()
        self.url = f"amqp://guest:guest@{self.host}:{self.port}//"
        (self.folder / "plugins").write_text("[].")
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = {self.host}:{self.port}\n"
            f"distribution.listener.interface = {self.host}\n{settings}"
        )
        environment = {
            **os.environ,
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(free_port()),
            "ERL_EPMD_ADDRESS": self.host,
            "RABBITMQ_NODENAME": "jobs@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONF_ENV_FILE": os.devnull,
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+sbwt none +sbwtdcpu none +sbwtdio none -rabbit channel_tick_interval 500"
            ),
        }
        # Erlang would start its port mapper as a daemon that nobody stops.
        self.epmd = Process([epmd], self.folder / "epmd.log", environment)
        self.launch([path], environment)

    def probe(self):
        from kombu import Connection

        with Connection(self.url, connect_timeout=2) as connection:
            return connection.connect()

    def close(self):
        self.send(signal.SIGKILL)
        self.epmd.kill()
        super().close()
