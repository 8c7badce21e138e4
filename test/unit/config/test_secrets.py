from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from support.common import run_cli, save_room

from fisheye_perception.config.secrets import expand_url, has_password, redact_text, redact_url


def test_expand_url_preserves_any_password_in_credentials_and_query(rng, monkeypatch):
    monkeypatch.setenv("CAMERA", "127.0.0.1:8554")
    for _ in range(20):
        secret = "".join(rng.choice(list("a9@:/?#&=%+ $é{}"), 12))
        monkeypatch.setenv("SECRET", f"{secret}\r")

        parts = urlsplit(expand_url("rtsp://me:${SECRET}@${CAMERA}/main?pwd=${SECRET}"))

        assert (unquote(parts.password), parts.port) == (secret, 8554)
        assert parse_qs(parts.query) == {"pwd": [secret]}


@pytest.mark.parametrize("source", ["${UNSET_HERE}", "rtsp://me:${UNSET_HERE}@127.0.0.1/main"])
def test_unset_variable_error_names_the_key_and_the_variable(tmp_path, source):
    path = save_room(tmp_path, {"cameras": {"door": {"source": source}}})

    assert "door.source: the environment variable UNSET_HERE" in run_cli("count", path, fails=True)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("rtsp://me:hunter2@127.0.0.1/main", "rtsp://127.0.0.1"),
        ("rtsp://me:a@b hunter2@127.0.0.1:554/main", "rtsp://127.0.0.1:554"),
        ("rtsps://[::1]:7441/hunter2?enableSrtp", "rtsps://[::1]:7441"),
        ("http://127.0.0.1?user=me&pwd=hunter2", "http://127.0.0.1"),
        ("http://127.0.0.1#hunter2", "http://127.0.0.1"),
        ("rtsp://127.0.0.1/user=me_password=hunter2", "rtsp://127.0.0.1"),
        ("rtsp://me:${PASSWORD}@${HOST}:${PORT}/hunter2", "rtsp://${HOST}:${PORT}"),
        ("${CAMERA_URL}/hunter2", "${CAMERA_URL}"),
        ("me:hunter2@127.0.0.1/main", "127.0.0.1"),
        ("/site/127.0.0.1:554/hunter2", "/site/127.0.0.1:554"),
        ("/site/rtsp:/127.0.0.1/hunter2", "/site/rtsp://127.0.0.1"),
        ("rtsp://me:12/hunter2@127.0.0.1/main", "rtsp://***"),
        ("http://127.0.0.1/video?login=me@hunter2", "http://***"),
        ("rtsp://me:hunter2/main", "rtsp://***"),
    ],
)
def test_redaction_keeps_only_scheme_host_and_port(url, expected):
    assert redact_url(url) == expected
    assert redact_text(f"cannot open '{url}': timed out") == f"cannot open '{expected}': timed out"


def test_redact_url_removes_a_path_with_spaces():
    assert redact_url("rtsp://127.0.0.1/main hunter2") == "rtsp://127.0.0.1"


@pytest.mark.parametrize(
    "text",
    [
        "/videos/12:30/hall@2x.mp4",
        "`broker` must be like mqtt://host, mqtts://host or host:1883",
        "start its URL with rtsp:// or http://",
    ],
)
def test_text_without_a_secret_is_unchanged(text):
    assert redact_text(text) == redact_url(text) == text


def test_has_password_distinguishes_a_token_from_a_stream_path():
    assert has_password("rtsps://127.0.0.1:7441/Zx81kQp0aLm3Vt7B?enableSrtp")
    assert not has_password("rtsp://averylongcamerahostname/h264Preview_01_main")


@pytest.mark.parametrize("command", ["count", "detect", "track", "report", "init"])
def test_command_errors_omit_a_token_in_the_path(tmp_path, command):
    options = {"detect": ["-o", tmp_path / "out"], "track": ["-o", tmp_path / "out", "--fps", 1]}
    url = (
        "ftp://127.0.0.1/hunter2"
        if command in ("count", "detect")
        else "http://127.0.0.1/hunter2.yaml"
    )

    assert "hunter2" not in run_cli(command, url, *options.get(command, []), fails=True)


def test_room_file_error_omits_a_url_used_as_a_key_and_keeps_the_cause(tmp_path):
    path = save_room(tmp_path, {"cameras": {"door": {"rtsp://127.0.0.1/hunter2": None}}})

    assert run_cli("count", path, fails=True).endswith("door.rtsp://127.0.0.1: unknown key\n")


def test_usage_error_omits_a_token_in_a_surplus_argument():
    message = run_cli("check", "room.yaml", "rtsp://127.0.0.1/hunter2", fails=True)

    assert "rtsp://127.0.0.1" in message
    assert "hunter2" not in message
