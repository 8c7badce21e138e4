from pathlib import Path

import pytest

from fisheye_perception.errors import InputError
from fisheye_perception.files import (
    check_output_paths,
    list_visible_files,
    read_bytes_limited,
    write_atomically,
)


def test_read_bytes_limited_rejects_endless_device():
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_bytes_limited(Path("/dev/zero"), 2**20)


def test_write_atomically_replaces_file_only_on_exit(tmp_path):
    (path := tmp_path / "output").write_text("old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert path.read_text() == "old"
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "new")


def test_write_atomically_preserves_file_after_exception(tmp_path):
    (path := tmp_path / "output").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_check_output_paths_rejects_symlink_to_input(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "input")
    with pytest.raises(InputError, match="link: this command already uses"):
        check_output_paths([tmp_path / "input", None], [None, tmp_path / "link"])


def test_list_visible_files_sorts_naturally_without_hidden_files():
    paths = map(Path, ["b10", "._b1", "B9", "a"])
    assert [path.name for path in list_visible_files(paths)] == ["a", "B9", "b10"]
