import json

import pytest
from support.common import DEMO_DIRECTORY, run_cli_process, save_room

from fisheye_perception.benchmark.results import STAGES

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds the input, the outputs and the TMPDIR of one run at twice the size."""
    directory = tmp_path_factory.mktemp("bench")
    (directory / "tmp").mkdir()
    camera = {"source": str(DEMO_DIRECTORY / "camera_1.mp4")}
    room_path = save_room(directory, {"cameras": {"door": camera}})
    options = ["--only", *STAGES, "--through", "library", "command", "--scale", 2, "--seconds", 1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(directory / "tmp"))
        output = run_cli_process("bench", room_path, *options, "-o", directory / "bench.json")
    (directory / "stdout.txt").write_text(output)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return json.loads((directory / "bench.json").read_text())


def test_json_has_the_documented_keys(results):
    sections = ["machine", "room", "sizes", "timings", "live", "idle_cores", "start", "skipped"]
    assert [*results] == sections
    assert [*results["timings"][0]] == ["stage", "interface", "scale", "frames", "ms", "cpu_ms"]
    size = {"scale": 2, "width": 1448, "height": 1448, "people": 32, "boxes": 32}
    assert results["sizes"] == [size]


def test_every_stage_is_timed_or_skipped(results):
    frame_counts = {(row["interface"], row["stage"]): row["frames"] for row in results["timings"]}

    expected = {"read": 2, "detect": 2, "track": 10, "fuse": 10, "count": 10, "chain": 2}
    assert frame_counts == {("library", stage): count for stage, count in expected.items()} | {
        ("command", stage): expected[stage] for stage in ("detect", "track", "fuse", "chain")
    }
    assert [*results["skipped"]] == ["read through command", "count through command"]


def test_cpu_time_of_a_command_includes_its_startup(results):
    cpu_ms = {(row["interface"], row["stage"]): row["cpu_ms"] for row in results["timings"]}

    assert min(cpu_ms.values()) > 0
    for stage in ("detect", "track", "fuse", "chain"):
        assert cpu_ms["library", stage] < cpu_ms["command", stage]


def test_table_shows_the_saved_values(directory, results):
    output = (directory / "stdout.txt").read_text()

    [row] = [line.split() for line in output.splitlines() if "detect  library" in line]
    timing = results["timings"][1]
    assert [float(cell.replace(",", "")) for cell in row[2:]] == pytest.approx(
        [timing["ms"], timing["cpu_ms"], timing["frames"]], rel=0.01
    )
    assert "1448 x 1448 pixels" in output


def test_no_other_file_is_left(directory):
    names = sorted(path.name for path in directory.rglob("*"))

    assert names == ["bench.json", "room.yaml", "stdout.txt", "tmp"]
