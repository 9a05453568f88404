"""graphc.inspect.html on small graphs: selecting, searching, moving about, loops, branches and memory."""

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn
from graphc.ifelse import ifelse
from tests.reports.page import details, listed, marked, row
from tests.reports.test_views import HOSTILE
from tests.support import line_of

X = "\N{MULTIPLICATION SIGN}"


def model(**options):
    images, labels = T.ftensor4("images"), T.ivector("labels")
    w = graphc.shared(np.ones((4, 3, 3, 3), "float32"), "w")
    h = T.nnet.relu(T.nnet.conv2d(images, w) * 1 + 2)
    scores = T.log(T.nnet.softmax(h.max((2, 3))))
    return graphc.function([images, labels], scores.T * labels, device="cpu", **options)


def test_a_click_shows_the_counterpart_and_all_about_it(show):
    f = model(profile=True)
    f(np.ones((2, 3, 8, 8), "float32"), [0, 1])
    page = show(f)
    assert page.locator("#run .step").count() == len(f.latest_plan().steps)
    assert f"f32 2{X}4" in page.locator("#written .edge").all_text_contents()

    row(page, "written", "relu").click()
    said = page.inner_text("#details")
    assert marked(page, "run", "linked") == ["relu"] and line_of(model, "T.nnet.relu") in said
    assert "h = T.nnet.relu(T.nnet.conv2d(images, w) * 1 + 2)" in said and "float32(2, 4, 6, 6)" in said
    assert "channels-last, strides (576, 4, 96, 16)" in said and "GFLOP/s" in said
    assert page.text_content("#details pre") == f.latest_plan().steps[0].source
    assert any("float32(2, 4, 6, 6)" in text for text in listed(page, "In use"))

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
    page.wait_for_function("panes[0].viewport.view.scale > 1.2")
    assert node.bounding_box()["width"] > 1.2 * moved["width"]


def test_names_stay_text_in_a_notebook_too(show):
    inputs = [T.dvector(name) for name in HOSTILE]
    f = graphc.function(inputs, T.exp(sum(inputs[1:], inputs[0])), name=HOSTILE[3])
    page = show(f, in_notebook=True)
    assert page.locator("h1").text_content() == HOSTILE[3]
    titles = []
    for box in page.locator("#written .input .row").all():
        box.press("Enter")
        titles.append(page.locator("#details h3").text_content())
    assert sorted(titles) == sorted(HOSTILE)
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


def test_an_lstm_that_feeds_a_branch_has_a_page_with_shapes(show):
    x, flag = T.ftensor3("x"), T.iscalar("flag")
    out = nn.LSTM(5, 7)(x)[0]
    f = graphc.function([x, flag], ifelse(flag > 0, out.sum(), out.mean()), device="cpu")
    f(np.ones((6, 3, 5), "float32"), 1)
    edges = show(f).locator("#written .edge").all_text_contents()
    assert f"f32 3{X}28" in edges and not any("?" in text for text in edges)


def is_inside(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    return all(b[at] <= a[at] and a[at] + a[n] <= b[at] + b[n] for at, n in (("x", "width"), ("y", "height")))


def test_a_loop_and_a_branch_are_frames_and_hoisted_work_leads_into_the_body(show):
    x, flag, (w, u) = T.ftensor3("x"), T.iscalar("flag"), T.fmatrices("w", "u")
    h = graphc.scan(lambda row, h: T.tanh(row.dot(w) + h.dot(T.exp(u))), x, T.zeros_like(x[0]))[0]
    f = graphc.function([x, w, u, flag], ifelse(flag > 0, T.sin(h), T.cos(h)), device="cpu")
    f(np.ones((6, 3, 4), "float32"), *[np.eye(4, dtype="float32")] * 2, 1)
    page = show(f)
    for pane in ("written", "run"):
        assert is_inside(row(page, pane, "tanh"), page.locator(f"#{pane} .loop-frame"))
        assert "hoisted" in row(page, pane, "exp").text_content()
        assert "hoisted" not in row(page, pane, "tanh").text_content()
    for side, op in [("then", "sin"), ("else", "cos")]:
        assert f"{side}: f32 6{X}3{X}4" in page.locator("#written .edge").all_text_contents()
        title = page.locator("#run .side").filter(has_text=side)
        (frame,) = (frame for frame in page.locator("#run .side-frame").all() if is_inside(title, frame))
        assert is_inside(row(page, "run", op), frame)

    product = page.locator("#run .step.hoisted")
    assert "MatMul" in product.text_content() and not is_inside(product, page.locator("#run .loop-frame"))
    ends = page.evaluate(
        """[...byId("run").querySelectorAll(".edge path")].map(path => [0, path.getTotalLength()].map(at => {
            const { x, y } = path.getPointAtLength(at).matrixTransform(path.getScreenCTM());
            return [x, y];
        }))"""
    )

    def touches(point, box):
        x, y = point
        return -3 < x - box["x"] < box["width"] + 3 and -3 < y - box["y"] < box["height"] + 3

    body = page.locator("#run .step").filter(has_text="tanh").bounding_box()
    at_frame = [end for start, end in ends if touches(start, product.bounding_box())]
    assert any(
        start == pytest.approx(at, abs=2) and touches(end, body) for start, end in ends for at in at_frame
    )


def test_a_tensor_that_goes_into_a_branch_is_in_the_chart_and_the_totals(show):
    x, flag = T.fmatrix("x"), T.iscalar("flag")
    large = T.exp(x)
    f = graphc.function([x, flag], ifelse(flag > 0, large.sum(), large.max()), device="cpu")
    f(np.ones((1024, 1024), "float32"), 1)
    page = show(f)
    assert 2**22 <= f.latest_plan().arena_bytes < 2**22 + 2**14
    assert "4.00 MiB of intermediates" in page.text_content("#summary")
    assert page.text_content("#peak").startswith("Peak: 4 MiB")
    row(page, "run", "Sum").click()  # it is still there while the side runs
    assert listed(page, "In use")[0].startswith("4 MiB") and "(1024, 1024)" in listed(page, "In use")[0]


def test_a_promotion_to_float64_stands_out_and_a_norms_statistics_do_not(show):
    x = T.fmatrix("x")
    normed = nn.LayerNorm(4)(x)
    wide = normed * np.arange(4.0)
    f = graphc.function([x], T.tanh(wide), device="cpu", profile=True)
    f(np.ones((3, 4), "float32"))
    page = show(f)
    assert page.locator("#written .promotes .row.first").all_text_contents() == ["mul to float64"]
    assert f"f64 3{X}4" in page.locator("#written .edge.wide").all_text_contents()
    assert len(listed(page, "Promotions")) == str(f.profile).count("PROMOTES TO float64") == 1
    product = graphc.function([x], x.dot(np.eye(4)).astype("float32"))
    assert show(product).locator("#written .promotes").count() == 1
    assert not show(graphc.function([x], normed)).locator(".promotes, .wide").count()


def test_what_is_cut_says_so_and_long_names_keep_their_ends(show):
    x = y = T.fvector("encoder.layers.11.self_attention.output_projection.weight_7")
    for _ in range(20):
        y = T.tanh(y)
    page = show(graphc.function([x], y, device="cpu"))
    label = page.locator("#written .input .row").text_content()
    assert "\N{HORIZONTAL ELLIPSIS}" in label and label.startswith("encoder") and label.endswith("weight_7")
    assert page.locator("#run .step").text_content().endswith("and 4 more")
    row(page, "run", "step 1").click()
    assert len(listed(page, "Counterparts")) == 10
    page.get_by_role("button", name="10 of 20; show all").click()
    assert len(listed(page, "Counterparts")) == 20


def test_a_long_kernel_is_highlighted_and_can_be_widened_and_copied(show):
    f = model()
    page = show(f, arguments=[(2, 3, 8, 8), (2,)], target="sm_90")
    source = f.plan((2, 3, 8, 8), (2,), target="sm_90").steps[0].source
    row(page, "run", "step 1").click()
    assert "__global__" in page.locator("pre .keyword").all_text_contents()
    colours = page.evaluate("[...document.querySelectorAll('pre span')].map(x => getComputedStyle(x).color)")
    assert len(set(colours)) > 2 and page.evaluate(
        "(pre => pre.scrollWidth <= pre.clientWidth)(document.querySelector('pre'))"
    )

    def width():
        return page.locator("#details").bounding_box()["width"]

    narrow = width()
    page.click(".widen")
    assert width() > 1000
    page.click(".widen")
    assert width() == narrow
    page.hover("#grip"), page.mouse.down(), page.mouse.move(766, 300), page.mouse.up()
    assert width() == pytest.approx(600, abs=2)

    page.get_by_role("button", name="Copy").click()
    page.evaluate("add(document.body, 'textarea').focus()")
    page.keyboard.press("ControlOrMeta+V")
    assert page.input_value("textarea").strip() == source.strip()


def test_the_page_says_what_it_lacks_and_keeps_the_times_that_it_has(show):
    f, shapes = model(profile=True), [(2, 3, 8, 8), (2,)]
    with pytest.warns(UserWarning, match=r"arguments=\[<images, of rank 4>, <labels, of rank 1>\]"):
        page = show(f, target="sm_90")
    assert "arguments=[" in page.text_content(".notice") and "kernel" not in page.text_content("#summary")
    assert "no times yet" in show(f, arguments=shapes).text_content(".notice")

    f(np.ones(shapes[0], "float32"), [0, 1])
    times = listed(show(f), "Slowest")
    assert (
        times
        and listed(show(f, arguments=shapes), "Slowest") == times
        and not page.locator(".notice").count()
    )
    assert listed(show(f, arguments=[(5, 3, 8, 8), (5,)]), "Slowest") == times
    assert "on images float32(2, 3, 8, 8)" in page.text_content(".notice")
    assert not listed(show(f, arguments=shapes, target="sm_90"), "Slowest")
    assert "the calls ran on cpu, and not on sm_90" in page.text_content(".notice")


def test_a_narrow_window_shows_one_pane_at_a_time(show):
    page = show(model())
    page.set_viewport_size({"width": 420, "height": 800})
    page.reload()
    panes = ["outline", "written", "run", "details"]
    row(page, "written", "relu").click()
    for pane in panes:
        page.click(f"#tabs [data-tab={pane}]")
        assert [name for name in panes if page.is_visible(f"#{name}")] == [pane]
        assert page.locator(f"#{pane}").bounding_box()["width"] == 420
    assert details(page).startswith("relu")
    page.click("#tabs [data-tab=run]")
    assert is_inside(page.locator("#run .linked"), page.locator("#run"))
