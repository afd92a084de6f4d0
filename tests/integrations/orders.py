"""An application's database, for tests that compare what it holds with the jobs that were sent."""

import sqlite3
from contextlib import closing

from sqlalchemy import ForeignKey, create_engine, event
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.pool import NullPool

SECRET = "an argument"
SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE orders (id INTEGER PRIMARY KEY, status TEXT,
    parent INTEGER REFERENCES orders DEFERRABLE INITIALLY DEFERRED);
INSERT INTO orders VALUES (1, 'old', NULL);
"""


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    status: Mapped[str] = mapped_column(default="new")
    parent: Mapped[int | None] = mapped_column(ForeignKey("orders.id"))


class Orders:
    def __init__(self, site, caplog):
        self.site, self.caplog, self.path = site, caplog, site.folder / "orders.db"
        with closing(sqlite3.connect(self.path)) as database:
            database.executescript("PRAGMA synchronous = OFF;" + SCHEMA)

    def engine(self, asynchronous=False, autocommit=False):
        create = create_async_engine if asynchronous else create_engine
        url = f"sqlite{'+aiosqlite' * asynchronous}:///{self.path}"
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = create(url, poolclass=NullPool, **options)
        events = getattr(engine, "sync_engine", engine)

        @event.listens_for(events, "connect")
        def configure(connection, _):
            connection.isolation_level = None
            connection.cursor().execute("PRAGMA foreign_keys = ON")
            connection.cursor().execute("PRAGMA synchronous = OFF")

        if not autocommit:  # SQLAlchemy's recipe, without which SQLite's savepoints commit.
            event.listen(events, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    def reset(self):
        with closing(sqlite3.connect(self.path)) as database:
            database.executescript(
                "PRAGMA synchronous = OFF; DELETE FROM orders;"
                "INSERT INTO orders VALUES (1, 'old', NULL)"
            )

    def rows(self):
        with closing(sqlite3.connect(self.path)) as database:
            return database.execute("SELECT id, status FROM orders").fetchall()

    def changed(self):
        return self.rows() != [(1, "old")]

    def stored(self, id):
        return self.site.jobs.get(id) is not None

    def check(self, id, sent):
        """The job is either stored, or named in one warning."""
        warnings = [one for one in self.caplog.records if id in one.getMessage()]
        assert (self.stored(id), len(warnings)) == (sent, int(not sent))
        for warning in warnings:
            assert warning.levelname == "WARNING"
            assert warning.getMessage().startswith(f"act[{id}] was not sent: ")
        assert SECRET not in self.caplog.text
