"""Decoding boxes, suppressing those that overlap, and examples/darknet_inference.py."""

import re

import numpy as np
import pytest
from PIL import Image
from scipy.special import logit

import graphc
from graphc import darknet
from tests.darknet.darknet_support import REFERENCE, reference, written
from tests.support import ROOT, run_python

EXAMPLE = ROOT / "examples" / "darknet_inference.py"


@pytest.mark.parametrize(
    ("head", "anchor"),
    [("[yolo] num=3 mask=2,0 anchors=5,3,1,1,9,9", (5, 3)), ("[region] num=2 anchors=9,9,2.5,1.5", (5, 3))],
)
def test_an_anchored_box_is_where_the_formula_puts_it(tmp_path, head, anchor):
    net = darknet.load(written(tmp_path, f"[max] stride=2 {head} classes=2", (14, 4, 4)))
    x = np.full((2, 2, 7, 8, 12), -30.0)
    x[1, 1, :, 2, 8] = [logit(0.25), 0, np.log(2), 0, logit(0.9), logit(0.6), logit(0.8)]
    nothing, found = net.detect(x.reshape(2, 14, 8, 12))
    (width, height), (across, down) = anchor, (2 * 4.25, 2 * 1.5)
    box = [across - width, down - height / 2, across + width, down + height / 2]
    assert nothing.boxes.shape == (0, 4) and list(found.classes) == [1, 0]
    np.testing.assert_allclose(found.boxes, [box, box], rtol=1e-5)
    np.testing.assert_allclose(found.scores, [0.72, 0.54], rtol=1e-5)
    assert list(net.detect(x.reshape(2, 14, 8, 12), threshold=0.6)[1].classes) == [1]


def test_a_first_version_box_is_where_the_formula_puts_it(tmp_path):
    net = darknet.load(written(tmp_path, "[detection] side=2 num=2 classes=2 coords=4 sqrt=1", (1, 4, 12)))
    classes, confidences, boxes = np.zeros((4, 2)), np.zeros((4, 2)), np.zeros((4, 2, 4))
    classes[2, 1], confidences[2, 1], boxes[2, 1] = 0.8, 0.75, [0.5, 0.25, 0.5, 0.5]
    (found,) = net.detect(np.concatenate([classes, confidences, boxes], None).reshape(1, 1, 4, 12))
    np.testing.assert_allclose(np.concatenate(found, None), [1.5, 2, 4.5, 3, 0.6, 1], rtol=1e-6)


def test_suppression_keeps_just_the_boxes_that_no_better_kept_one_covers(rng):
    corners = rng.integers(0, 12, (150, 2))
    boxes = np.hstack([corners, corners + rng.integers(1, 8, (150, 2))])
    scores, classes = rng.random(150), rng.integers(0, 3, 150)
    cells = [{(x, y) for x in range(a, c) for y in range(b, d)} for a, b, c, d in boxes]
    expected = []
    for i in np.argsort(-scores):
        rivals = [cells[j] for j in expected if classes[j] == classes[i]]
        if all(len(cells[i] & rival) <= 0.25 * len(cells[i] | rival) for rival in rivals):
            expected.append(i)
    assert list(darknet.non_maximum_suppression(boxes, scores, 0.25, classes)) == expected
    assert len(darknet.non_maximum_suppression(boxes, scores, 0.25)) < len(expected) < 150


def test_bad_requests_for_boxes_are_refused():
    with pytest.raises(graphc.ShapeError, match=r"got \(3, 4\), \(2,\)"):
        darknet.non_maximum_suppression(np.zeros((3, 4)), [1, 2])
    with pytest.raises(TypeError, match="yolo, region or detection"):
        reference("classifier").detect(np.zeros((1, 3, 28, 28)))
    with pytest.raises(ValueError, match="threshold must lie between 0 and 1"):
        reference("resized").detect(np.zeros((1, 3, 16, 16)), threshold=50)


def test_the_example_finds_the_squares_that_it_draws(tmp_path):
    printed = run_python(EXAMPLE, flags="device=cpu", cwd=tmp_path).stdout
    found = {
        name: list(map(int, box.split())) for name, box in re.findall(r"(\w+) +\d+%((?: +\d+){4})", printed)
    }
    assert found.keys() == {"red", "green", "blue"} and printed.count("%") == 3
    for name, (left, top) in {"red": (32, 48), "green": (128, 16), "blue": (192, 80)}.items():
        np.testing.assert_allclose(found[name], [left, top, left + 32, top + 32], atol=1)
    with Image.open(tmp_path / "detections.png") as picture:
        assert picture.size == (256, 160)


def test_the_example_takes_files(tmp_path):
    def run(case, picture, **options):
        files = [REFERENCE / case / "net.cfg", REFERENCE / case / "net.weights", picture]
        return run_python(EXAMPLE, *files, "--threshold", 0.1, flags="device=numpy", cwd=tmp_path, **options)

    Image.linear_gradient("L").resize((50, 90)).save(tmp_path / "grey.jpg")
    assert "%" in run("yolo_two_heads", "grey.jpg").stdout and (tmp_path / "detections.png").exists()
    assert run("classifier", "grey.jpg").stdout.count("%") == 5
    failed = run("classifier", "missing.jpg", check=False)
    assert failed.returncode and "missing.jpg" in failed.stderr and "Traceback" not in failed.stderr
