import pytest
from support.dashboards import launch_browser


@pytest.fixture(scope="module")
def browser():
    """Scoped to a module, because Playwright's event loop blocks other tests' `asyncio.run`."""
    with launch_browser() as browser:
        yield browser
