"""Opens the dashboard's page in a browser."""

from contextlib import contextmanager

import numpy as np
import pytest
from support.common import wait_until
from support.dashboards import SESSION_TOKEN

expect = pytest.importorskip("playwright.sync_api", reason="needs the `test` extra").expect
expect.set_options(timeout=30_000)

DESKTOP = {"viewport": {"width": 1100, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 780}, "has_touch": True, "is_mobile": True}


@contextmanager
def open_page(browser, dashboard, options, token=SESSION_TOKEN):
    """Fail on an exception, a Content Security Policy violation or a request to another origin."""
    origin = f"http://127.0.0.1:{dashboard.port}/"
    request_urls = []
    messages = []
    with browser.new_context(reduced_motion="reduce", **options) as context:
        page = context.new_page()
        page.on("request", lambda request: request_urls.append(request.url))
        page.on("pageerror", lambda error: messages.append(str(error)))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(f"{origin}#token={token}" if token else origin)
        yield page
    assert [message for message in messages if "Failed to load" not in message] == []
    assert {url.removeprefix("blob:").startswith(origin) for url in request_urls} == {True}


def wait_for_background(page):
    """Wait for the floor plan's description, which refits the view. It needs the token."""
    expect(page.locator("#drawing-card")).to_be_visible()


def get_pixel(locator, x_fraction=0.5, y_fraction=0.5):
    box = wait_until(locator.bounding_box)  # None if a render has just replaced the element
    return np.array([box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"]])


def click_buttons(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()
