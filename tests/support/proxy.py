"""A TCP proxy on loopback that can cut, freeze and refuse connections."""

import re
import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, url):
        host, port = re.search(r"([\w.]+):(\d+)/", url).groups()
        self._target = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = url.replace(f"{host}:{port}/", f"127.0.0.1:{self._listener.getsockname()[1]}/")
        self._sockets, self._flowing, self._refusing = set(), threading.Event(), False
        self._flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self._refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(self._target)
                except OSError:
                    client.close()
                    continue
                for pair in ((client, server), (server, client)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(pair[0])
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, target):
        with source:
            with suppress(OSError):
                while data := source.recv(65536):
                    self._flowing.wait()
                    target.sendall(data)
            with suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)

    def cut(self):
        for one in list(self._sockets):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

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
