import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def chromium():
    """A headless browser. If there is none, the tests fail: `make test-clients` gets one."""
    # Imported here, since environments without it collect this folder too.
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=ROOT / ".venv-chromium/chromium") as browser,
    ):
        yield browser
