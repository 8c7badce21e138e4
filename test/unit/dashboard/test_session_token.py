import os
import stat
from unittest.mock import Mock

import pytest

from fisheye_perception.dashboard.session_token import make_stream_private


@pytest.fixture
def log_file(tmp_path):
    with (tmp_path / "launch.log").open("w") as file:
        os.fchmod(file.fileno(), 0o644)
        yield file


def test_redirected_output_is_restricted_to_its_owner(log_file):
    assert make_stream_private(log_file)
    assert stat.S_IMODE(os.fstat(log_file.fileno()).st_mode) == 0o600


@pytest.mark.parametrize("error", [PermissionError, None], ids=["denied", "ignored"])
def test_output_whose_mode_cannot_be_changed_is_not_private(log_file, monkeypatch, error):
    monkeypatch.setattr(os, "fchmod", Mock(side_effect=error))

    assert not make_stream_private(log_file)
