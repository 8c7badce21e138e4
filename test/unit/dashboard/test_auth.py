import base64

import pytest
from support.dashboards import SESSION_TOKEN, SINGLE_CAMERA_YAML, DashboardHarness, make_shape
from werkzeug import Request

from fisheye_perception.config.outputs import DashboardConfig
from fisheye_perception.dashboard.auth import AccessPolicy
from fisheye_perception.errors import InputError

TOKEN = "sésame: a=b, voilà"  # the last byte of its UTF-8 is a space in Latin-1
BEARER = f"Bearer {TOKEN}".encode().decode("latin-1")
BASIC = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
PATHS = ["/", "/static/app.js", "/metrics", "/api/occupancy", "/api/layout", "/api/state"]
REMOTE_REQUESTS = [
    {"headers": {"Host": "room.test"}},
    {"headers": {"Host": "localhost.test"}},
    {"headers": {"Host": "["}},
    {"headers": {"Via": "1.1 proxy"}},
    {"headers": {"X-Forwarded-For": "192.0.2.1"}},
    {"headers": {}, "environ_base": {"REMOTE_ADDR": "192.0.2.1"}},
]


@pytest.fixture
def create_dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("DASHBOARD_TOKEN", TOKEN)
    return lambda config: DashboardHarness(tmp_path, f"{SINGLE_CAMERA_YAML}dashboard: {config}")


@pytest.fixture
def protected_dashboard(create_dashboard):
    return create_dashboard("{token: '${DASHBOARD_TOKEN}'}")


def request_image(dashboard, options):
    headers = options["headers"] | {"Authorization": BEARER}
    return dashboard.client.get("/api/image?camera=door", **options | {"headers": headers})


@pytest.mark.parametrize(
    ("config", "expected_error"),
    [
        ("{address: 0.0.0.0}", "dashboard: .*0.0.0.0.*`token`"),
        ("{address: '::', token: ''}", "`token`"),
        ("{address: '127.0.0.1:80'}", "dashboard.address: "),
        ("{token: '${NO_SUCH_TOKEN}'}", "dashboard.token: .*NO_SUCH_TOKEN"),
        ("{token: $DASHBOARD_TOKEN}", "write a variable as"),
        ("{token: hunter2}", "8 characters"),
    ],
)
def test_unsafe_config_is_rejected_without_its_token(create_dashboard, config, expected_error):
    with pytest.raises(InputError, match=expected_error) as error_info:
        create_dashboard(config)

    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    "header", ["", "Bearer", BEARER[:-1], "Basic !", "Basic é", TOKEN, f"Bearer {SESSION_TOKEN}"]
)
def test_every_route_rejects_a_wrong_token(protected_dashboard, header):
    client = protected_dashboard.client
    headers = {"Authorization": header}

    responses = [client.get(path, headers=headers) for path in [*PATHS, "/missing"]]
    responses.append(client.post("/api/layout", json={"changes": []}, headers=headers))

    assert {response.status_code for response in responses} == {401}
    assert {response.www_authenticate.type for response in responses} == {"basic"}


@pytest.mark.parametrize("header", [BEARER, BASIC])
def test_every_route_accepts_the_token_on_any_host(protected_dashboard, header):
    headers = {"Authorization": header, "Host": "room.test"}

    for path in PATHS:
        with protected_dashboard.client.get(path, headers=headers) as response:
            assert response.status_code == 200, path


@pytest.mark.parametrize("options", REMOTE_REQUESTS)
def test_remote_request_is_forbidden_without_a_configured_token(tmp_path, options):
    assert DashboardHarness(tmp_path).client.get("/metrics", **options).status_code == 403


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_counts_on_loopback_need_no_token(tmp_path, address):
    client = DashboardHarness(tmp_path).app.test_client()

    for path in PATHS:
        with client.get(path, environ_base={"REMOTE_ADDR": address}) as response:
            assert response.status_code == 200, path


@pytest.mark.parametrize("header", ["", "Bearer ", f"Bearer {SESSION_TOKEN}0"])
def test_images_and_edits_on_loopback_need_the_session_token(tmp_path, header):
    dashboard = DashboardHarness(tmp_path)
    client = dashboard.client
    client.environ_base["HTTP_AUTHORIZATION"] = header
    body = {"changes": [{"after": make_shape("new")}]}

    responses = [client.post(path, json=body) for path in ("/api/layout", "/api/warnings")]
    responses.append(client.get("/api/image?camera=door"))
    image = client.get("/api/state?camera=door&image=1").json["image"]

    assert {(item.status_code, item.www_authenticate.type) for item in responses} == {
        (401, "bearer")
    }
    assert "need a token" in image["unavailable_reason"]
    assert ("image", "door") not in dashboard.topic_cache.expire_topics()
    assert dashboard.path.read_text() == SINGLE_CAMERA_YAML


def test_empty_session_token_matches_no_request():
    policy = AccessPolicy(DashboardConfig(), session_token="")

    assert not policy.has_token(Request.from_values(headers={"Authorization": "Bearer "}))


@pytest.mark.parametrize("options", REMOTE_REQUESTS)
def test_remote_image_is_forbidden_despite_the_token(protected_dashboard, options):
    response = request_image(protected_dashboard, options)

    assert response.status_code == 403
    assert "share_pictures: true" in response.json["error"]
    assert not protected_dashboard.topic_cache.expire_topics()


def test_remote_image_is_served_when_config_allows_it(create_dashboard):
    dashboard = create_dashboard("{token: '${DASHBOARD_TOKEN}', share_pictures: true}")
    dashboard.published_values["image", "door"] = b"jpeg"

    assert request_image(dashboard, REMOTE_REQUESTS[-1]).status_code == 503  # starts to subscribe
    assert request_image(dashboard, REMOTE_REQUESTS[-1]).data == b"jpeg"


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_cross_site_save_is_forbidden(tmp_path, headers):
    dashboard = DashboardHarness(tmp_path)
    body = {"changes": [{"after": make_shape("new")}]}

    assert dashboard.client.post("/api/layout", json=body, headers=headers).status_code == 403
    assert dashboard.path.read_text() == SINGLE_CAMERA_YAML
