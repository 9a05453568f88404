"""The page is tested in headless Chromium, at a laptop's size."""

import os
import shutil

import pytest

import graphc

FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import Error, sync_playwright  # here, as the real-GPU command does not bring it

    found = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        try:
            started = playwright.chromium.launch(
                executable_path=found, args=[*FLAGS.split(), "--disable-sync"]
            )
        except Error as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Chromium does not start: {error}")
        yield started
        started.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. It may raise no error, and ask for nothing but its own file."""
    tab, complaints, path = (
        browser.new_page(viewport={"width": 1366, "height": 768}),
        [],
        tmp_path / "page.html",
    )
    tab.set_default_timeout(60_000)
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("dialog", lambda dialog: complaints.append(dialog.dismiss() or "a dialog"))
    tab.on(
        "request",
        lambda request: request.url.partition("#")[0] == path.as_uri() or complaints.append(request.url),
    )

    def opened(f, in_notebook=False, **options):
        page = graphc.inspect.html(f, path, **options)
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{page._repr_html_()}', encoding="utf-8")
        tab.goto("about:blank")  # else only the selection in the URL would change
        tab.goto(path.as_uri())
        frame = tab.frame_locator("iframe") if in_notebook else tab
        frame.locator("#written svg > g[transform]").wait_for(state="attached")
        return frame

    yield opened
    tab.close()
    assert not complaints
