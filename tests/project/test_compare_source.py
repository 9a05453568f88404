import re
import shutil
import subprocess

import pytest

from tests import compare_source, optional
from tests.support import ROOT


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A repository of its own, with today's code as its one commit."""
    if not shutil.which("git"):
        optional.lacking("there is no git")
    for folder in ("graphc", "ops", "cuda_templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder, True, shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setattr(compare_source, "ROOT", tmp_path)
    return tmp_path


def test_a_changed_template_is_reported_and_nothing_else(checkout, capsys):
    cases = ["--case", "map", "--case", "whole sum"]
    for name, word in (("map.cu.j2", "threadIdx.x"), ("module.c.j2", "Generated")):
        (template,) = checkout.rglob(name)
        template.write_text(template.read_text().replace(word, "CHANGED"))
    assert compare_source.main(["HEAD", "HEAD", *cases]) == 0
    assert re.fullmatch(r"0 of \d+ sources differ\n", capsys.readouterr().out)

    assert compare_source.main(["HEAD", *cases]) == 1
    printed = capsys.readouterr().out
    changed = ["map, cpu, the rest", "map, sm_90, step 1", "whole sum, cpu, the rest"]
    assert re.findall(r"^\+\+\+ working tree: (.*)", printed, re.MULTILINE) == changed
    assert re.search(r"^-.*threadIdx\.x.*\n\+.*CHANGED", printed, re.MULTILINE) and "\n3 of " in printed


def test_a_side_that_cannot_be_planned_is_not_taken_for_equal(checkout, capsys):
    shutil.rmtree(checkout / "graphc")
    for commit in ("nowhere", "HEAD"):
        with pytest.raises(SystemExit, match="2"):
            compare_source.main([commit, "--case", "map"])
        assert "differ" not in capsys.readouterr().out


def test_the_corpus_reaches_every_kind_of_kernel():
    sources = compare_source.sources_in(ROOT, [])
    kinds = "map rows columns running contraction scatter ctc_lattice custom"
    for target, own in (("cpu", "blocked_map panels"), ("sm_90", "tiled transpose horizontal")):
        text = "".join(source for label, source in sources.items() if f", {target}, " in label)
        assert {*kinds.split(), *own.split()} <= set(re.findall(r"\b([a-z_]+)_\d+\(", text))


def test_a_size_that_varies_is_not_in_the_source():
    sources = compare_source.sources_in(ROOT, ["varying map"])
    assert not any("33" in sources[f"varying map, {target}, step 1"] for target in ("cpu", "sm_90"))
