import pytest

from fisheye_perception.history import database, database_writer


@pytest.fixture
def path(tmp_path):
    return tmp_path / "room #1?.history.sqlite"


@pytest.fixture(autouse=True)
def empty_state_directory(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(database_writer, "COPY_POLL_SECONDS", 0)


@pytest.fixture(autouse=True)
def no_disk_synchronization(monkeypatch):
    open_for_writing = database.open_for_writing

    def open_unsynchronized(path):
        connection = open_for_writing(path)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    monkeypatch.setattr(database, "open_for_writing", open_unsynchronized)
