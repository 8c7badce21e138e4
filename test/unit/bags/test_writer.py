import errno
import shutil
import stat
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml
from rosbags.rosbag2 import Writer
from support.bags import IMAGE_TOPIC, read_bag_messages, read_periods, write_periods

from fisheye_perception.bags import writer
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.errors import InputError


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_metadata_has_qos_as_string_for_humble(tmp_path, storage):
    with closing(BagWriter(tmp_path / "bag", storage)) as bag:
        write_periods(bag, [0])
    metadata = yaml.safe_load((tmp_path / "bag/metadata.yaml").read_text())
    [topic] = metadata["rosbag2_bagfile_information"]["topics_with_message_count"]
    assert topic["topic_metadata"]["offered_qos_profiles"] == ""


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_full_disk_leaves_complete_bag(tmp_path, storage, monkeypatch):
    with closing(BagWriter(tmp_path / "bag", storage)) as bag:
        write_periods(bag, range(3))
        usage = SimpleNamespace(total=2**30, free=2**20)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(InputError, match="the disk is full"):
            write_periods(bag, [3])
    assert len(read_bag_messages(tmp_path / "bag")[IMAGE_TOPIC]) == 3


def test_failed_write_preserves_earlier_messages(tmp_path, monkeypatch):
    def raise_quota_error(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", 0)
    with closing(BagWriter(tmp_path / "bag", "mcap")) as bag:
        write_periods(bag, range(3))
        monkeypatch.setattr(Writer, "write", raise_quota_error)
        with pytest.raises(InputError, match="quota"):
            write_periods(bag, [3])
    assert read_periods(tmp_path / "bag") == [0, 1, 2]


@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_bag_is_readable_only_by_its_owner(tmp_path, storage):
    path = tmp_path / "bags/monday"
    with closing(BagWriter(path, storage)) as bag:
        write_periods(bag, [0])
    modes = [stat.S_IMODE(entry.stat().st_mode) for entry in (path, *path.iterdir())]
    assert modes == [0o700, 0o600, 0o600]


def test_existing_path_is_rejected(tmp_path):
    with pytest.raises(InputError, match="exists already"):
        BagWriter(tmp_path, "mcap")


def test_sqlite_path_with_uri_character_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot contain"):
        BagWriter(tmp_path / "a#b", "sqlite3")
    assert not list(tmp_path.iterdir())


def test_empty_bag_is_removed_on_close(tmp_path):
    BagWriter(tmp_path / "empty", "mcap").close()
    assert not list(tmp_path.iterdir())
