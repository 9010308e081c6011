import shutil
import sys
from types import SimpleNamespace

import pytest

from normprobe_cli.app import main


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page asks for anything else, or complains."""
    contexts, troubles = [], []

    def visit(path, width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, **options))
        page = contexts[-1].new_page()

        def on_request(request):
            if request.url.partition("#")[0] != path.as_uri():
                troubles.append(f"request: {request.url}")

        page.on("request", on_request)
        page.on("console", lambda message: troubles.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: troubles.append(f"error: {error}"))
        page.on("dialog", lambda dialog: (troubles.append("dialog"), dialog.dismiss()))
        page.goto(path.as_uri())
        return page

    yield visit
    for context in contexts:
        context.close()
    assert troubles == []


@pytest.fixture
def normprobe(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["normprobe", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == code, err
        return SimpleNamespace(out=out, err=err)

    return call


@pytest.fixture
def quick_figures(monkeypatch):
    """Leaves the PNGs blank, for tests that do not look at them: they take most of the time."""
    monkeypatch.setattr("normprobe.report.figure_files.png_bytes", lambda chart, metadata: b"")
