"""A TCP proxy on loopback that can delay, count, cut, freeze and refuse what passes through it."""

import re
import socket
import threading
import time
from contextlib import suppress


class Proxy:
    def __init__(self, url, delay=0.0):
        host, port = re.search(r"([\w.]+):(\d+)/", url).groups()
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = url.replace(f"{host}:{port}/", f"127.0.0.1:{self._listener.getsockname()[1]}/")
        #: The seconds that it adds to a round trip.
        self.delay = delay
        #: How often a client has connected, and how often one has spoken after its server had.
        self.connections = self.round_trips = 0
        self._sockets, self._silent, self._answered = set(), set(), set()
        self._flowing, self._refusing = threading.Event(), False
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                try:
                    if self._refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                self._answered.add(client)
                for source, target in ((client, server), (server, client)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(source)
                    pair = source, target, client
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target, client):
        """What arrives together is delayed together, so that the delay limits no throughput."""
        with source:
            with suppress(OSError):
                while data := source.recv(65536):
                    if source is not client:
                        self._answered.add(client)
                    elif client in self._answered:
                        self._answered.remove(client)
                        self.round_trips += 1
                    if self.delay:
                        time.sleep(self.delay / 2)
                        with suppress(BlockingIOError):
                            data += source.recv(2**24, socket.MSG_DONTWAIT)
                    self._flowing.wait()
                    if source not in self._silent:
                        target.sendall(data)
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)

    def cut(self):
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Drop all that the open connections send from now on, as a NAT that forgot them does."""
        self._silent |= self._sockets

    def freeze(self):
        self._flowing.clear()

    def stop(self):
        self._refusing = True
        self.cut()

    def resume(self):
        self._refusing = False
        self._flowing.set()

    def close(self):
        self.stop()
        self._flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
