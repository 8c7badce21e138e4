import math
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.rosbag2.storage_mcap import McapWriter, zstd
from support.bags import (
    IMAGE_TOPIC,
    START_TIME,
    make_uncalibrated_room,
    read_periods,
    write_periods,
)

from fisheye_perception.bags import writer
from fisheye_perception.bags.messages import COMPRESSED_IMAGE_TYPE, load_typestore, serialize_jpeg
from fisheye_perception.bags.reader import BagReader
from fisheye_perception.bags.writer import BagWriter
from fisheye_perception.errors import InputError


@pytest.fixture(params=["mcap", "sqlite3"])
def storage(request):
    return request.param


def write_bag(path, storage, periods):
    with closing(BagWriter(path, storage)) as bag:
        write_periods(bag, periods)
    return path


@pytest.fixture
def split_bag(tmp_path, storage):
    first, second = (write_bag(tmp_path / f"b_{n}", storage, range(n, n + 8)) for n in (2, 10))
    [file] = second.glob("b_*")
    file.rename(first / file.name)
    metadata = yaml.safe_load((first / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"].append(file.name)
    (first / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    return first


@pytest.fixture
def foreign_bag(tmp_path):
    with closing(BagWriter(tmp_path / "bag", "mcap")) as bag:
        for topic in ("/a_cam/image", "/usb/image"):
            bag.write(topic, COMPRESSED_IMAGE_TYPE, serialize_jpeg(1, "", b""), 10**9)
    return tmp_path / "bag"


def test_bag_opens_by_directory_metadata_or_storage_file(tmp_path, storage):
    directory = write_bag(tmp_path / "bag", storage, range(8))
    paths = [directory, *directory.iterdir()]
    assert list(map(read_periods, paths)) == [list(range(8))] * 3


@pytest.mark.parametrize("name", ["plain", "café #1?"])
def test_split_bag_is_read_in_order(tmp_path, split_bag, name):
    assert read_periods(split_bag.rename(tmp_path / name)) == list(range(2, 18))


@pytest.mark.parametrize("damage", [os.unlink, lambda file: file.write_text("not a bag file")])
def test_split_bag_is_read_without_a_lost_file(split_bag, damage, caplog):
    [file] = split_bag.glob("b_2.*")
    damage(file)
    BagReader(split_bag, make_uncalibrated_room()).log_warnings()
    assert file.name in caplog.text
    assert read_periods(split_bag) == list(range(10, 18))


@pytest.mark.parametrize("text", ["", "rosbag2_bagfile_information:\n  vers", "{[", "\0\0"])
def test_split_bag_is_read_despite_invalid_metadata(split_bag, text):
    (split_bag / "metadata.yaml").write_text(text)
    assert read_periods(split_bag) == list(range(2, 18))


def test_bag_of_recorder_killed_during_file_compression_is_read(split_bag):
    (split_bag / "metadata.yaml").unlink()
    first, second = sorted(split_bag.iterdir(), reverse=True)
    Path(f"{first}.zstd").write_bytes(zstd.compress(first.read_bytes()))
    first.unlink()
    Path(f"{second}.zstd").write_bytes(zstd.compress(second.read_bytes())[:50])
    assert read_periods(split_bag) == list(range(2, 18))


def test_truncated_compressed_file_gives_a_prefix(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", 0)
    with closing(BagWriter(tmp_path / "bag", storage)) as bag:
        write_periods(bag, range(20), 50_000)
    [file] = (tmp_path / "bag").glob("bag.*")
    (path := Path(f"{file}.zstd")).write_bytes(zstd.compress(file.read_bytes())[:-5])
    periods = read_periods(path)
    assert periods == list(range(max(len(periods), 15)))


def test_compressed_messages_are_read_without_metadata(tmp_path, storage):
    bag = Writer(tmp_path / "bag", version=9, storage_plugin=StoragePlugin[storage.upper()])
    bag.set_compression(CompressionMode.MESSAGE, CompressionFormat.ZSTD)
    with bag:
        store = load_typestore()
        connection = bag.add_connection(IMAGE_TOPIC, COMPRESSED_IMAGE_TYPE, typestore=store)
        bag.write(connection, 10**9, serialize_jpeg(1, "", b"\x07"))
    (tmp_path / "bag/metadata.yaml").unlink()
    assert read_periods(tmp_path / "bag") == [7]


@pytest.mark.parametrize("serialization_format", ["cdr", "protobuf"])
def test_foreign_topic_without_a_definition_is_ignored(tmp_path, storage, serialization_format):
    with closing(BagWriter(tmp_path / "bag", storage)) as bag:
        write_periods(bag, range(4))
        connection = bag._writer.add_connection(
            "/door",
            "site_msgs/msg/Door",
            msgdef="bool is_open",
            rihs01="RIHS01_" + "0" * 64,
            serialization_format=serialization_format,
        )
        bag._writer.write(connection, START_TIME * 10**9, b"\0\1\0\0\1")
    [file] = (tmp_path / "bag").glob("bag.*")
    file.write_bytes(file.read_bytes().replace(b"ros2msg", b"unknown"))
    assert read_periods(file.parent) == read_periods(file) == [0, 1, 2, 3]


def test_mcap_without_message_indices_is_read(tmp_path, monkeypatch):
    close_chunk = McapWriter.close_chunk

    def close_unindexed_chunk(mcap):
        mcap.chunk.msgs.clear()
        close_chunk(mcap)

    monkeypatch.setattr(McapWriter, "close_chunk", close_unindexed_chunk)
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", 0)
    assert read_periods(write_bag(tmp_path / "bag", "mcap", range(4))) == [0, 1, 2, 3]


def test_truncated_database_keeps_the_messages_before_the_cut(tmp_path, caplog):
    with closing(BagWriter(tmp_path / "bag", "sqlite3")) as bag:
        write_periods(bag, range(100), 20_000)
    os.truncate(tmp_path / "bag/bag.db3", 1_000_000)
    BagReader(tmp_path / "bag", make_uncalibrated_room()).log_warnings()
    assert "is truncated" in caplog.text
    periods = read_periods(tmp_path / "bag")
    assert periods == list(range(max(len(periods), 45)))


@pytest.mark.parametrize("mode", ["FILE", "MESSAGE", "STORAGE"])
def test_compressed_bag_with_zero_stamps_skips_corrupt_message(tmp_path, mode, caplog):
    bag = Writer(tmp_path / "bag", version=9, storage_plugin=StoragePlugin.MCAP)
    bag.set_compression(CompressionMode[mode], CompressionFormat.ZSTD)
    with bag:
        store = load_typestore()
        connection = bag.add_connection(IMAGE_TOPIC, COMPRESSED_IMAGE_TYPE, typestore=store)
        for index in range(8):
            data = serialize_jpeg(0, "", b"payload")[: 15 if index == 2 else None]
            bag.write(connection, START_TIME * 10**9 + index * 250_000_000, data)
    messages = BagReader(tmp_path / "bag", make_uncalibrated_room()).read_messages()
    assert [message.frame.timestamp - START_TIME for message in messages] == [0, 0.75, 1, 1.5]
    assert caplog.text.count("skipped") == 1


def test_guessed_topic_is_logged(foreign_bag, caplog):
    BagReader(foreign_bag, make_uncalibrated_room("a"))
    assert "guessed that a is /a_cam/image" in caplog.text


def test_overridden_topic_is_not_logged(foreign_bag, caplog):
    BagReader(foreign_bag, make_uncalibrated_room("a"), ["a=/a_cam/image"]).log_warnings()
    assert caplog.messages == []


def test_missing_camera_warning_lists_unused_topics(foreign_bag, caplog):
    BagReader(foreign_bag, make_uncalibrated_room("a b")).log_warnings()
    assert "nothing from b; --topic CAMERA=/TOPIC chooses among /usb/image" in caplog.text


def test_bag_of_killed_recorder_is_read_without_modification(
    tmp_path, storage, monkeypatch, caplog
):
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", 0)
    with closing(BagWriter(tmp_path / "open", storage)) as bag:
        write_periods(bag, range(5))
        monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", math.inf)
        write_periods(bag, range(5, 15), 400_000)  # overflows the buffers onto the disk
        path = shutil.copytree(tmp_path / "open", tmp_path / "killed")
    contents = {file: file.read_bytes() for file in path.iterdir()}
    periods = read_periods(path)
    assert periods == list(range(max(len(periods), 5)))
    BagReader(path, make_uncalibrated_room()).log_warnings()
    assert "is truncated" in caplog.text
    assert contents == {file: file.read_bytes() for file in path.iterdir()}


def test_sqlite_write_ahead_log_is_read(tmp_path):
    path = write_bag(tmp_path / "bag", "sqlite3", range(4))
    (path / "metadata.yaml").unlink()
    with closing(sqlite3.connect(path / "bag.db3", isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute(
            "INSERT INTO messages SELECT id + 9, 1, timestamp + 5e9, data FROM messages"
        )
        assert read_periods(path) == [0, 1, 2, 3] * 2


def test_bag_truncated_at_any_length_gives_prefix_or_error(tmp_path, storage, rng, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_SECONDS", 0)
    [file] = write_bag(tmp_path / "bag", storage, range(10)).glob("bag.*")
    full_size = file.stat().st_size
    for size in sorted([0, 5, 8, *rng.integers(0, full_size, 20), full_size - 1], reverse=True):
        os.truncate(file, size)
        try:
            periods = read_periods(file.parent)
        except InputError:
            assert size < (50_000 if storage == "sqlite3" else 5000)
        else:
            assert periods == list(range(len(periods)))
            assert storage == "sqlite3" or len(periods) >= min(size // 3500 - 1, 10)
