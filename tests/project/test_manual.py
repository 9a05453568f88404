"""The code in the README and the docs runs, and prints what the blocks marked `output` show."""

import re
import runpy

import pytest

import graphc
from tests.support import ROOT, run_python

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NET = "[net]\nwidth=416\nheight=416\nchannels=3\n[convolutional]\nfilters=6\nsize=1\nstride=32\n"
CFGS = {"yolov3-tiny": NET + "[yolo]\nclasses=1\nanchors=9,9\n", "darknet19": NET + "[avgpool]\n[softmax]\n"}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.simulated] * (name == "simulator.md"))
        for name in PAGES
        if blocks(name, "python")
    ],
)
@pytest.mark.parametrize("where", ["numpy", pytest.param("cpu", marks=pytest.mark.sweep)])
def test_the_code_on_a_page_runs(name, where, tmp_path):
    for stem, text in CFGS.items() if name == "darknet.md" else ():
        (cfg := tmp_path / f"{stem}.cfg").write_text(text)
        graphc.darknet.load(cfg).save_weights(tmp_path / f"{stem}.weights")
    printed = run_python(
        "-c", "\n".join(blocks(name, "python")), flags=f"device={where}", cwd=tmp_path
    ).stdout
    for line in "".join(blocks(name, r"\w+ output")).splitlines():
        assert line.strip() in printed


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
            assert (target := page.parent / file if file else page).exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
    assert {"README.md", *re.findall(r"\(docs/([\w-]+\.md)\)", PAGES["README.md"].read_text("utf-8"))} == set(
        PAGES
    )


def test_the_reference_and_the_settings_are_current():
    current = runpy.run_path(ROOT / "docs/reference.py")["text"]()
    assert PAGES["reference.md"].read_text("utf-8") == current, "run `python docs/reference.py`"
    listed = re.findall(r"^\| `(\w+)` \|", PAGES["settings.md"].read_text("utf-8"), re.MULTILINE)
    assert set(listed) == set(type(graphc.config).__annotations__)
