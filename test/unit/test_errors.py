import sys

from support.common import run_cli


def test_missing_library_error_names_extra_and_creates_no_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fisheye_perception.simulation.scene", None)

    error = run_cli("simulate", "-o", tmp_path / "room", fails=True)

    assert "FISHEYE_EXTRAS=simulate" in error
    assert not list(tmp_path.iterdir())
