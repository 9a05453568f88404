"""graphc.inspect.html, in headless Chromium."""

import os
import shutil

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from tests.reports.test_views import HOSTILE
from tests.support import line_of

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
        browser.new_page(viewport={"width": 1500, "height": 900}),
        [],
        tmp_path / "page.html",
    )
    tab.set_default_timeout(60_000)
    tab.on("pageerror", lambda error: complaints.append(error))
    tab.on("console", lambda message: complaints.append(message.text))
    tab.on("dialog", lambda dialog: complaints.append(dialog.dismiss() or "a dialog"))
    tab.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))

    def opened(f, in_notebook=False, **options):
        page = graphc.inspect.html(f, path, **options)
        if in_notebook:
            path.write_text(f'<meta charset="utf-8">{page._repr_html_()}', encoding="utf-8")
        tab.goto(path.as_uri())
        frame = tab.frame_locator("iframe") if in_notebook else tab
        frame.locator("#run svg > g[transform]").wait_for(state="attached")
        return frame

    yield opened
    tab.close()
    assert not complaints


def model(**options):
    images, labels = T.ftensor4("images"), T.ivector("labels")
    w = graphc.shared(np.ones((4, 3, 3, 3), "float32"), "w")
    h = T.nnet.relu(T.nnet.conv2d(images, w) * 1 + 2)
    scores = T.log(T.nnet.softmax(h.max((2, 3))))
    return graphc.function([images, labels], scores.T * labels, device="cpu", **options)


def row(page, pane, text):
    return page.locator(f"#{pane} .row").filter(has_text=text).first


def marked(page, pane, mark):
    return page.locator(f"#{pane} .row.{mark}").all_text_contents()


def test_a_click_shows_the_counterpart_and_all_about_it(show):
    f = model(profile=True)
    f(np.ones((2, 3, 8, 8), "float32"), [0, 1])
    page = show(f)
    assert page.locator("#run .step").count() == len(f.latest_plan().steps)
    assert "2\N{MULTIPLICATION SIGN}4" in page.locator("#written .edge").all_text_contents()

    row(page, "written", "relu").click()
    details = page.inner_text("#details")
    assert marked(page, "run", "linked") == ["relu"] and line_of(model, "T.nnet.relu") in details
    assert "h = T.nnet.relu(T.nnet.conv2d(images, w) * 1 + 2)" in details and "float32(2, 4, 6, 6)" in details
    assert "channels-last, strides (576, 4, 96, 16)" in details and "GFLOP/s" in details
    assert page.text_content("#details pre") == f.latest_plan().steps[0].source
    assert page.locator("#arena .block.live").count() and "in use" in page.text_content("#arena h2")

    row(page, "written", "mul").click()
    assert marked(page, "run", "linked") == ["add"] and "drop_neutral_element" in page.inner_text("#details")
    row(page, "run", "LogSoftmax").click()
    assert marked(page, "written", "linked") == ["Softmax{axis=1}", "log"]
    assert "log_of_softmax" in page.inner_text("#details")
    page.keyboard.press("Escape")
    assert not marked(page, "written", "linked") and "slowest steps" in page.inner_text("#details").lower()


def test_search_pan_and_zoom(show):
    page = show(model(), arguments=[(2, 3, 8, 8), (2,)], target="sm_90")
    page.fill("#search", "CONV")
    page.press("#search", "Enter")
    assert marked(page, "written", "chosen") == ["Conv2d"] and page.text_content("#found").startswith("1 of")
    assert "__global__" in page.text_content("#details pre")
    page.fill("#search", "no such thing")
    assert page.text_content("#found") == "0 matches" and not marked(page, "run", "match")

    node = row(page, "written", "relu")
    before = node.bounding_box()
    page.mouse.move(before["x"] + 5, before["y"] + 5)
    page.mouse.down(), page.mouse.move(before["x"] + 65, before["y"] + 45, steps=3), page.mouse.up()
    moved = node.bounding_box()
    assert (moved["x"], moved["y"]) == pytest.approx((before["x"] + 60, before["y"] + 40), abs=2)
    assert marked(page, "written", "chosen") == ["Conv2d"]  # a drag is no click
    page.mouse.wheel(0, -300)
    page.wait_for_function("panes[0].view.scale > 1.2")
    assert node.bounding_box()["width"] > 1.2 * moved["width"]


def test_names_stay_text_in_a_notebook_too(show):
    inputs = [T.dvector(name) for name in HOSTILE]
    f = graphc.function(inputs, T.exp(sum(inputs[1:], inputs[0])), name=HOSTILE[3])
    page = show(f, in_notebook=True)
    assert page.locator("h1").text_content() == HOSTILE[3]
    for number, name in enumerate(HOSTILE):
        page.locator("#written .input .row").nth(number).click()
        assert page.locator("#details h3").text_content() == name
    assert page.locator("img, b").count() == 0


def test_loops_branches_and_a_function_that_was_never_called(show):
    x = T.dmatrix("x")
    h = graphc.scan(lambda row, h: T.tanh(row + h), x, x[0])[0]
    f = graphc.function(
        [x], graphc.ifelse.ifelse(h.sum() > 0, T.nlinalg.det(h), T.cos(h).max()), device="cpu"
    )
    for called in (False, True):
        page = show(f)
        for name in ("tanh", "cos", "Det"):
            row(page, "written", name).click()
            assert marked(page, "run", "linked") in ([name], [name, "Identity"])
        row(page, "written", "tanh").click()
        assert ("float64(2)" in page.inner_text("#details")) == called
        f(np.eye(2))
    assert show(x).locator("#written .row").all_text_contents() == ["x"]


@pytest.mark.sweep
def test_resnets_training_step_can_be_read(show):
    net, x, labels = nn.models.ResNet18(), T.ftensor4("x"), T.ivector("labels")
    loss = nn.CrossEntropyLoss()(net(x), labels)
    f = graphc.function(
        [x, labels], loss, updates=graphc.optim.SGD(net.parameters(), 0.1, momentum=0.9).updates(loss)
    )
    page = show(f, arguments=[(8, 3, 224, 224), (8,)], target="cpu")
    assert page.locator("#run .step").count() == len(f.plan((8, 3, 224, 224), (8,), target="cpu").steps)
    for width, height in page.evaluate("data.panes.map(pane => pane.size)"):
        assert 4 * width < height  # a column, and not a wall of edges
    assert page.evaluate("panes.map(pane => pane.view.scale)") == [0.9, 0.9]
    page.fill("#search", "Conv2dGradWeights")
    page.press("#search", "Shift+Enter")
    page.locator("#details button").first.click()
    for pane in ("written", "run"):
        assert 0 < page.locator(f"#{pane} .chosen, #{pane} .linked").first.bounding_box()["y"] < 770
