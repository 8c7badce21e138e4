"""Corrections on the dashboard's page, in Chromium, against a pipeline with a fake clock."""

import pytest
from support.corrections import create_dashboard
from support.pages import DESKTOP, PHONE, click_buttons, expect, open_page


@pytest.fixture
def room(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    dashboard, harness = create_dashboard(tmp_path)
    with dashboard:
        yield dashboard, harness


def test_box_is_corrected_and_restored(browser, room):
    dashboard, harness = room
    for topic_type in ("image", "detections", "counted"):
        dashboard.topic_cache.request_topic((topic_type, "a"), 1)
    harness.run_for(1)
    with open_page(browser, dashboard, DESKTOP) as page:
        click_buttons(page, "Show image")
        page.get_by_role("button", name="Counted person 1").press("Enter")
        click_buttons(page, "Not a person")
        expect(page.locator("#correction-list li")).to_contain_text("1 object in a")
        expect(page.locator(".corrected-box")).to_have_count(1)
        assert harness.run_for(1).count == 1

        page.locator("#correction-list button").click()

        expect(page.locator("#correction-list li")).to_have_count(0)
        assert harness.run_for(2).count == 2


def test_empty_room_is_corrected_once_its_camera_is_live(browser, room):
    dashboard, harness = room
    with open_page(browser, dashboard, PHONE) as page:
        page.locator("#corrections summary").tap()
        harness.now += 60
        click_buttons(page, "The room is empty now")  # the confirmation is dismissed by default
        expect(page.locator("#correct-empty-room")).to_be_enabled()
        expect(page.locator("#correction-errors")).to_be_hidden()
        page.on("dialog", lambda dialog: dialog.accept())
        click_buttons(page, "The room is empty now")
        expect(page.locator("#correction-errors")).to_contain_text(
            "Camera a: the camera is not live"
        )
        harness.run_for(1)

        click_buttons(page, "The room is empty now")

        expect(page.locator("#correction-list li")).to_contain_text("2 objects in a")
        expect(page.locator("#correction-errors")).to_be_hidden()
        assert harness.run_for(1).count == 0


def test_viewer_without_a_valid_token_sees_no_setup_controls(browser, room):
    with open_page(browser, room[0], DESKTOP, token="") as page:
        expect(page.locator("#count")).to_have_text("2")
        expect(page.locator("#token-notice")).to_be_hidden()

        page.evaluate("location.hash = 'token=expired'")

        expect(page.locator("#token-notice")).to_be_visible()
        for selector in ("#edit", "#corrections", "#placement-setup", "#hand-counts"):
            expect(page.locator(selector)).to_be_hidden()
