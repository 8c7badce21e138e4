import inspect
import re
import shutil
import statistics
from operator import attrgetter

import numpy as np
import pytest
from support.common import (
    DEMO_DIRECTORY,
    DEMO_FPS,
    ROOT_DIRECTORY,
    compute_recall,
    get_true_count,
    read_demo_images,
    read_demo_labels,
    save_video,
)
from support.manual import read_examples

import fisheye_perception

PAGES = sorted([*ROOT_DIRECTORY.glob("*.md"), *ROOT_DIRECTORY.glob("docs/**/*.md")])


def read_prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in list_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT_DIRECTORY)))
def test_every_relative_link_has_a_target(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(page, link)] == []


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    """Has the demo's room file, and three seconds of its first video."""
    directory = tmp_path_factory.mktemp("clone")
    (directory / "demo").mkdir()
    shutil.copy(DEMO_DIRECTORY / "room.yaml", directory / "demo")
    images = read_demo_images("camera_1", 3 * DEMO_FPS)
    save_video(directory / "demo/camera_1.mp4", images, DEMO_FPS)
    return directory


@pytest.fixture
def run_example(clone_directory, monkeypatch):
    """Runs the example under a heading, and returns its variables."""
    monkeypatch.chdir(clone_directory)

    def run(heading):
        variables = {}
        exec(read_examples()[heading], variables)
        return variables

    return run


@pytest.mark.parametrize("heading", ["Counting a video", "Counting your own frames"])
def test_counting_example_prints_a_count_per_period(run_example, capsys, heading):
    run_example(heading)

    rows = map(str.split, capsys.readouterr().out.splitlines())
    timestamps, statuses, counts = zip(*rows, strict=True)
    assert list(map(float, timestamps)) == [0, 0.5, 1, 1.5, 2, 2.5]
    assert set(statuses) == {"OK"}
    # Seated people can drop out for a moment once the background model starts.
    assert statistics.median(map(int, counts)) == pytest.approx(get_true_count(2.5), abs=1)


def test_detection_example_finds_the_labelled_people(run_example):
    boxes = run_example("Detecting in an image")["boxes"]

    assert compute_recall(read_demo_labels("camera_1")[0].boxes.xywha, boxes.xywha) > 0.6


def test_tracking_example_keeps_two_ids(run_example, capsys):
    run_example("Tracking your own boxes")

    assert capsys.readouterr().out.splitlines() == ["[1 2]"] * 10


def test_fusion_example_locates_two_people(run_example):
    people = run_example("Fusing your own boxes")["results"][-1].fusion.people

    positions = sorted(person.position.tolist() for person in people)
    np.testing.assert_allclose(positions, [[6.675, 5], [8.975, 7]], atol=0.4)  # the demo's truth
    assert [len(person.track_ids) for person in people] == [3, 3]


def test_python_reference_has_every_public_name():
    page = (ROOT_DIRECTORY / "docs/reference/python.md").read_text(encoding="utf-8")

    assert [name for name in fisheye_perception.__all__ if f"`{name}" not in page] == []


def test_python_reference_has_the_actual_parameter_names():
    page = (ROOT_DIRECTORY / "docs/reference/python.md").read_text(encoding="utf-8")
    signatures = re.findall(r"(?m)^\| `([\w.]+)\((.*?)\)`", page)

    assert len(signatures) > 10
    for name, arguments in signatures:
        parameters = inspect.signature(attrgetter(name)(fisheye_perception)).parameters
        documented_names = re.findall(r"(?:^|, )\**(\w+)", arguments)
        assert documented_names == [parameter for parameter in parameters if parameter != "self"]
