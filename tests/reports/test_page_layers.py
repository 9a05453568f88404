"""graphc.inspect.html on whole models, which it shows by layer."""

import itertools
import re

import numpy as np
import pytest

import graphc
import graphc.tensor as T
from graphc import nn, optim
from tests.reports.page import details, listed, marked, row

IMAGES = [(8, 3, 224, 224), (8,)]


def training_step(net, x, **options):
    labels = T.ivector("labels")
    loss = nn.CrossEntropyLoss()(net(x), labels)
    updates = optim.SGD(net.parameters(), 0.1, momentum=0.9).updates(loss)
    return graphc.function([x, labels], loss, updates=updates, device="cpu", **options)


@pytest.fixture(scope="module")
def small():
    def stage(inputs):
        return nn.Sequential({"conv": nn.Conv2d(inputs, 4, 3, padding=1), "act": nn.ReLU()})

    parts = {"stem": stage(3), "body": nn.Sequential(stage(4), stage(4)), "pool": nn.GlobalAvgPool()}
    f = training_step(nn.Sequential(parts | {"fc": nn.Linear(4, 3)}), T.ftensor4("images"), profile=True)
    f(np.ones((2, 3, 8, 8), "float32"), [0, 1])
    return f


def readable(page, pane):
    """The rows that are wholly in view at nine pixels or more, from the top down."""
    return page.evaluate(
        """pane => {
            const view = byId(pane).getBoundingClientRect();
            const rows = [...byId(pane).querySelectorAll(".row")];
            const fits = ({ left, right, top, bottom, height }) => height >= 13.4 &&
                left >= view.left && right <= view.right && top >= view.top && bottom <= view.bottom;
            const boxes = rows.map(row => [row.getBoundingClientRect(), row]).filter(([box]) => fits(box));
            return boxes.sort((a, b) => a[0].top - b[0].top).map(([, row]) => row.ariaLabel);
        }""",
        pane,
    )


def go_to(page, query):
    page.fill("#search", query)
    page.press("#search", "Enter")


def test_resnet_opens_as_its_stages_and_each_weight_gradient_leads_to_its_own_layer(show):
    net = nn.models.ResNet18()
    f = training_step(net, T.ftensor4("images"))
    page = show(f, arguments=IMAGES)
    stages = ["images", "conv1", "bn1", "maxpool", "layer1", "layer2", "layer3", "layer4", "avgpool", "fc"]
    for pane, is_fitted in itertools.product(("written", "run"), (False, True)):
        if is_fitted:
            page.click(f"#{pane} [data-fit]")
        assert [name for name in readable(page, pane) if name in stages] == stages

    peak = re.fullmatch(r"Peak: ([\d.]+) MiB at step (\d+), in .*", page.text_content("#peak"))
    plan = f.plan(*IMAGES)
    assert 0.8 * plan.arena_bytes < float(peak[1]) * 2**20 <= plan.arena_bytes
    chart, mark = (page.locator(name).bounding_box() for name in ("#memory svg", "#memory .peak"))
    page.mouse.click(mark["x"] + mark["width"] / 2, chart["y"] + 40)
    assert details(page).startswith(f"Step {peak[2]}:")
    page.locator(".list[aria-label='In use, at the peak'] + .more").click()
    tensors = listed(page, "In use, at the peak")
    units = {"B": 1, "KiB": 2**10, "MiB": 2**20}
    sizes = [
        float(n) * units[unit] for n, unit in (re.match(r"([\d.]+) (\w*?B)", x).groups() for x in tensors)
    ]
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == pytest.approx(
        float(peak[1]) * 2**20, rel=0.01
    )
    assert any("float32(8, 64, 112, 112)" in text for text in tensors)
    assert any(f"scratch of step {peak[2]}" in text for text in tensors)
    page.fill("#search", "scratch")
    assert any(text.endswith(f"(step {peak[2]})") for text in listed(page, "Matches"))

    layers = []
    for step in (step for step in plan.steps if "Conv2dGradWeights" in step.ops):
        layers += [
            x.split()[1].removesuffix(".weight") for x in step.writes if re.match(r"new \S+\.weight ", x)
        ]
        go_to(page, f"step {step.number}")
        assert page.evaluate("[...new Set(panes[0].marks.linked.map(item => item.module))]") == layers[-1:]
        assert any(name.startswith("Conv2dGradWeights") for name in readable(page, "written"))
    assert sorted(layers) == sorted(
        name for name, m in net.named_modules().items() if isinstance(m, nn.Conv2d)
    )


def test_a_transformer_opens_as_its_blocks(show):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)
    parts = {
        "embed": nn.Embedding(9, 16),
        "encoder": encoder,
        "last": lambda h: h[:, -1],
        "head": nn.Linear(16, 9),
    }
    page = show(training_step(nn.Sequential(parts), T.lmatrix("tokens")), arguments=[(2, 8), (2,)])
    names = ["tokens", "embed", *(f"encoder.layers.{n}" for n in range(4)), "head"]
    for pane in ("written", "run"):
        assert [name for name in readable(page, pane) if name in names] == names
    assert page.locator("#outline .name:visible").all_text_contents()[:7] == [
        "embed",
        "encoder",
        "layers",
        *(f"{n} Transformer" for n in range(4)),
    ]


def test_a_module_shows_its_cost_and_unfolds_in_both_panes_without_overlap(show, small):
    page = show(small)
    seconds, nbytes = re.search(
        r"([\d.]+) ms, ([\d.]+) KiB", row(page, "written", "body").text_content()
    ).groups()
    assert float(seconds) == pytest.approx(1e3 * small.profile.modules["body"], rel=0.01, abs=1e-4)
    assert float(nbytes) * 1024 >= 2 * (2 * 4 * 8 * 8 * 4)  # each stage's maps
    assert not row(page, "run", "step").count()
    for name in ("body", "+ 1", "+ conv"):
        row(page, "written", name).click()
    assert details(page).startswith("body.1.conv (Conv2d)") and "forward" in details(page)
    assert {"Conv2d", "Conv2dGradWeights"} <= set(page.locator("#run .row").all_text_contents())

    page.evaluate(
        "items.forEach(item => item.fold && unfolded.add(item.fold)); panes.forEach(p => p.render())"
    )
    for side in (0, 1):
        boxes = page.evaluate(
            f"[...panes[{side}].shown.values()].map(x => [x.item.parent.id, x.item.kind, x.area])"
        )
        for (parent, kind, a), (other, _, b) in itertools.combinations(boxes, 2):
            apart = (
                a[at] + a[n] <= b[at] or b[at] + b[n] <= a[at] for at, n in (("x", "width"), ("y", "height"))
            )
            assert parent != other or kind == "row" or any(apart)


def test_a_fused_step_names_its_ops_and_the_slowest_steps_their_layers(show, small):
    page = show(small)
    slowest = sorted(small.profile.steps, key=lambda step: -step.seconds)
    for text, step in zip(listed(page, "Slowest"), slowest[:10], strict=True):
        assert f"ms{step.module}" in text and step.module and text.endswith(f"(step {step.number})")
    go_to(page, "step " + next(s.number for s in small.profile.steps if s.module == "stem.conv"))
    found = [text.partition("{")[0] for text in listed(page, "Counterparts")]
    assert found == ["stem.conv Conv2d", "stem.conv add", "stem.act rectify"]


def test_search_finds_a_weights_readers_the_relus_and_one_step(show, small):
    page, steps = show(small), small.latest_plan().steps

    def found(query):
        page.fill("#search", query)
        return page.evaluate("matches.map(item => item.number ?? item.title)")

    readers = [step.number for step in steps if "body.0.conv.weight" in step.reads]
    assert len(readers) == 3 and found("body.0.conv.weight")[:3] == readers
    assert found("relu").count("rectify") == 3 and "stem.act" in found("ReLU")
    assert {s.number for s in steps if "rectify" in s.ops} <= set(found("relu"))
    assert found("step 8") == ["8"] and page.text_content("#found") == "1 match"
    assert len(marked(page, "run", "match")) == 1  # on the fold that hides it


def test_the_selection_is_in_the_url(show, small):
    page = show(small)
    go_to(page, "step 3")
    page.locator("#outline .name", has_text="fc").click()
    page.reload()
    assert details(page).startswith("fc (Linear)")
    page.go_back()
    assert page.url.endswith("#step-3") and details(page).startswith("Step 3:")
    assert any(name.startswith("Step 3:") for name in readable(page, "run"))
    page.go_back()
    assert not marked(page, "run", "chosen")


def test_the_keyboard_alone_reaches_a_node(show, small):
    page = show(small)

    def press_until(key, label):
        for _ in range(40):
            page.keyboard.press(key)
            if (page.evaluate("document.activeElement.ariaLabel") or "").startswith(label):
                return
        pytest.fail(f"{key} did not reach {label}")

    press_until("Tab", "images")
    press_until("ArrowDown", "fc")
    page.keyboard.press("ArrowRight")
    press_until("ArrowDown", "MatMul")
    page.keyboard.press("Enter")
    assert details(page).startswith("MatMul") and marked(page, "run", "linked") == ["MatMul"]
    press_until("ArrowLeft", "fc")
    page.keyboard.press("ArrowLeft")
    assert row(page, "written", "fc").get_attribute("aria-expanded") == "false"
