import io
import shutil

import pytest

from rho_fsm import draw
from tests.verify.traces import as_file


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a trace's page, which may log nothing and fetch nothing."""
    tab, file = browser.new_page(offline=True), tmp_path / "page.html"
    trouble, requests = [], []
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("console", lambda message: trouble.append(message.text))
    tab.on("request", lambda request: requests.append(request.url))

    def load(trace, **options):
        source = io.BytesIO(trace) if isinstance(trace, bytes) else as_file(trace)
        file.write_text(draw.page(source, **options), encoding="utf-8")
        tab.goto("about:blank")
        tab.goto(file.as_uri())
        return tab

    yield load
    tab.close()
    assert not trouble
    assert set(requests) == {file.as_uri()}
