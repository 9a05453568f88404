"""Reading cfgs as people save them, refusing bad ones, and writing weights back."""

import os
import pickle
import re
import struct
import tracemalloc

import numpy as np
import pytest

from graphc import darknet
from tests.darknet.darknet_support import REFERENCE, reference, written

pytestmark = pytest.mark.filterwarnings("error")
YOLO = REFERENCE / "yolo_two_heads"
HEADER = struct.pack("<3iQ", 0, 2, 0, 0)


def counting(path, count, header=HEADER):
    path.write_bytes(header + np.arange(count, dtype="<f4").tobytes())
    return path


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").rstrip().encode(),
        lambda text: text.replace("\n", "\r\r\n").encode("utf-16"),
        lambda text: text.replace("\n", " # größe = [2]\n; aside\n").encode("cp1252"),
        lambda text: text.replace("\n", ";note\n\t ").replace("=", "\t=\xa0").replace("[", "[ ").encode(),
        lambda text: re.sub(r"(mask.*)", r"\1, // three", text).replace("size=3", "size=+3.0").encode(),
        lambda text: text.replace("convolutional", "conv").replace("[net]", "[network]").encode(),
    ],
)
def test_a_cfg_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "net.cfg").write_bytes(saved((YOLO / "net.cfg").read_text()))
    net, x = darknet.load(tmp_path / "net.cfg", YOLO / "net.weights"), np.load(YOLO / "input.npy")
    for ours, clean in zip(net.predict(x), reference("yolo_two_heads").predict(x), strict=True):
        np.testing.assert_array_equal(ours, clean)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[conv] [Maxpool]", r"6: layer 1 \[Maxpool\]: .*not supported; did you mean 'maxpool'"),
        ("[conv] activation=silo", "6: layer 0 .*unknown activation 'silo'; the known ones are elu"),
        ("[conv] filters", "6: expected .*key=value, got 'filters'"),
        ("[conv] filters=3O", "6: .*`filters` must be a whole number, got '3O'"),
        ("[conv] size=2.5", "6: .*whole number"),
        ("[conv] stride=0", "6: .*`stride` must be from 1 to 4096, got 0"),
        ("[conv] filters=1e999", "6: .*`filters` must be"),
        ("[dropout] probability=0,5", "6: .*must be a number, got '0,5'"),
        ("[upsample] scale=nan", "6: .*must be a number"),
        ("[upsample] stride=0", "6: .*cannot be 0"),
        ("[conv] filters=6 groups=3", "7: .*4 input channels and 6 filters do not divide into 3 groups"),
        ("[conv] size=7", "5: .*size 7 does not fit in its input of 4 x 6 x 6"),
        ("[deconv] padding=3", "5: .*leaves nothing"),
        ("[maxpool] size=2 padding=3", "7: .*from 0 to 2"),
        ("[local] size=5 pad=1", "7: .*only for size 3"),
        ("[crop] crop_height=7", "6: .*from 1 to 6"),
        ("[softmax] groups=5", "5: .*144 does not divide into 5"),
        ("[reorg] stride=3", "5: .*multiple of 3 x 3"),
        ("[conv] [route]", "6: .*`layers` is missing"),
        ("[conv] [route] layers=0,1", "7: .*1 in `layers` means layer 1, but only layers 0 to 0 come"),
        ("[conv] [shortcut] from=-2", "7: .*-2 in `from` means layer -1"),
        ("[conv] [sam] from=0,0", "7: .*names 2 layers, and the limit is 1"),
        ("[conv] [max] stride=2 [route] layers=0,1", "8: .*layer 0 gives 1 x 6 x 6, layer 1 gives 1 x 3 x 3"),
        ("[conv] [crop] crop_height=3 crop_width=6 [shortcut] from=0", "9: .*add 1 x 6 x 6 to 1 x 3 x 6"),
        ("[yolo] classes=2 num=3", r"5: .*3 anchors x \(5 \+ 2 classes\) = 21 channels, but its input has 4"),
        ("[yolo] num=3 mask=1,3", "7: .*from 0 to 2, got 3"),
        ("[conv] coordconv=1", "6: .*`coordconv=1` would change the result"),
        ("[softmax] spatial=1", "6: .*`spatial=1` would change the result"),
        ("[conv_lstm] size=1 bottleneck=1", "7: .*`bottleneck=1` would change the result"),
        ("[conv_lstm] size=1 lstm_activation=relu", "7: .*`lstm_activation=relu` would change the result"),
        ("[empty] [max] maxpool_zero_nonmax=1", "7: .*`maxpool_zero_nonmax=1` would change the result"),
        ("[conv] xnor=1 dilation=2", "7: .*`dilation=2` .* not supported with `xnor`"),
        ("[conv] size=3 dilation=2", "7: .*`dilation` needs an odd size, and pad=1"),
        ("[crnn] size=3", "5: .*must keep the size of the maps, and size 3 with a padding of 0"),
        ("[conv] [conv] share_index=0", r"7: .*layer 0 is not a convolution .* shape \(1, 1, 1, 1\)"),
        ("[conv] [route] layers=0 groups=2", "6: .*1 x 6 x 6 do not divide into 2 groups"),
        ("[conv] [route] layers=0 group_id=1", "8: .*`group_id` must be from 0 to 0"),
        ("[conv] [conv] [scale_channels] from=0", "7: .*needs an input of 1 x 1 x 1, but gets 1 x 6 x 6"),
        ("[max] maxpool_depth=1 out_channels=3", "5: .*must be a multiple of 3"),
        ("[conv] filters=25 [yolo] nms_kind=diou", "8: .*unknown nms_kind 'diou'"),
        ("[softmax] tree=9k.tree", "6: .*there is no file '9k.tree' in the working directory"),
        ("[conv] filters=2000000000", "5: .*would hold 72,000,000,000 numbers"),
        ("[connected] output=99999999", r"5: .*weights of shape \(99999999, 144\) would hold"),
        ("[conv] filters=" + "1" * 500_000 + "x", "6: .*must be a whole number, got '1{40}'$"),
        ("[conv] activation=" + "a" * 9999, r"6: .*unknown activation 'a+\.\.\.a+'; the known"),
        ("[conv] coordconv=" + "2" * 9999, "6: .*`coordconv=2{40}` would change"),
        (f"[{'a' * 9999}]", "5: expected .*, got '.{60}'$"),
        (f"[conv] {'a' * 9999}=1", "6: expected .*, got 'a{60}'$"),
        ("[cost] " * 5000, "4101: there are more than 4,096 layers"),
        ("[cost] " + " ".join(f"k{n}=1" for n in range(300)), "262: .*more than 256 options"),
        ("[conv] [route] layers=" + "0," * 300, "7: .*names 300 layers, and the limit is 256"),
        ("[reorg] extra=599999856 [yolo] classes=1 num=100000000", "7: .*600,000,000 channels, and the"),
        ("[conv] [route] Layers=0", "6: .*`layers` is missing; write `Layers` in lower case"),
        ("[connected] output=46000 " * 4000, "7: layer 1 .* bytes, and this machine has"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_cfg_names_its_line(tmp_path, layers, message):
    with pytest.raises(darknet.FormatError, match=r"net\.cfg:" + message) as caught:
        darknet.load(written(tmp_path, layers))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no layers"),
        (HEADER, "is not a cfg"),
        pytest.param(b"\r" * 200_000, "has no layers", id="many returns"),
        pytest.param(b"#" * (2**20 + 1), "longer than 1,048,576 bytes", id="too long"),
        (b"<html>", r":1: expected \[net\]"),
        (b"[conv]\n[conv]", r"the first section must be \[net\]"),
        (b"[net]\nwidth=3\nchannels=1\n[conv]", r":1: \[net\]: `height` is missing"),
    ],
)
def test_what_is_not_a_cfg_is_refused(tmp_path, content, message):
    (tmp_path / "net.cfg").write_bytes(content)
    with pytest.raises(darknet.FormatError, match=message):
        darknet.load(tmp_path / "net.cfg")


def test_an_option_that_is_not_used_gives_a_warning(tmp_path):
    with pytest.warns(UserWarning) as caught:
        net = darknet.load(written(tmp_path, "[conv] filters=2 filters=3 strides=2 dilation=1"))
    assert net.shapes() == [(2, 6, 6)] and [w.lineno for w in caught] == [7, 8]
    assert "`strides` is ignored; did you mean `stride`?" in str(caught[1].message)


@pytest.mark.parametrize("folder", sorted(REFERENCE.glob("*/")), ids=lambda folder: folder.name)
def test_weights_are_written_back_byte_for_byte(tmp_path, folder):
    reference(folder.name).save_weights(tmp_path / "w")
    assert (tmp_path / "w").read_bytes() == (folder / "net.weights").read_bytes()


@pytest.mark.parametrize(
    ("header", "transposed"),
    [
        (struct.pack("<3iQ", 0, 2, 5, 2**40), False),
        (struct.pack("<4i", 0, 1, 0, -7), False),
        (struct.pack("<4i", 1000, 0, 0, 9), False),
        (struct.pack("<4i", 0, 1001, 0, 9), True),
    ],
)
def test_every_way_of_storing_weights_is_read_and_written(tmp_path, header, transposed):
    layers = """[conv] filters=2 size=2 flipped=1 batch_normalize=1 dontloadscales=1 [conv] dontload=1
        [connected] output=3 batch_normalize=1"""
    path = counting(tmp_path / "w", 2 + 32 + 3 + 75 + 9, header)
    before, net = path.read_bytes(), darknet.load(written(tmp_path, layers), path)
    state, matrix = net.state_dict(), np.arange(37, 112)
    assert (state["0.linear.weight"] == np.arange(2, 34).reshape(16, 2).T.reshape(2, 4, 2, 2)).all()
    assert (
        state["2.linear.weight"] == (matrix.reshape(25, 3).T if transposed else matrix.reshape(3, 25))
    ).all()
    assert list(state["0.norm.running_var"]) == [1, 1] and list(state["2.norm.running_var"]) == [
        118,
        119,
        120,
    ]
    net.save_weights(path)
    assert path.read_bytes() == before

    net.save_weights(path, complete=True)
    again = darknet.load(written(tmp_path, re.sub(r"dontload\S*", "", layers)), path)
    assert all((value == state[name]).all() for name, value in again.state_dict().items())


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (3, r"w has 32 bytes, but .*net.cfg needs 80: it ends 12 bytes into layer 0 \[conv\] \(line 5\)"),
        (5, r"ends just before layer 2 \[conv\] \(line 7\), which takes 40.*partial=True"),
        (16, "w has 84 bytes, .* needs 80: 4 are left after the last layer"),
    ],
)
def test_weights_of_the_wrong_length_name_the_layer(tmp_path, count, message):
    with pytest.raises(darknet.FormatError, match=message):
        darknet.load(written(tmp_path, "[conv] [max] [conv] filters=5"), counting(tmp_path / "w", count))


def test_the_length_is_checked_before_anything_is_allocated(tmp_path):
    cfg, weights = written(tmp_path, "[connected] output=1000000"), counting(tmp_path / "w", 9)
    tracemalloc.start()
    try:
        with pytest.raises(darknet.FormatError, match="needs 580,000,020"):
            darknet.load(cfg, weights)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    with pytest.raises(darknet.FormatError, match="16 bytes, which is too few even for a header"):
        darknet.load(cfg, counting(weights, 0, HEADER[:16]))


def test_weights_that_memory_cannot_hold_name_the_largest_layer(tmp_path, monkeypatch):
    cfg = written(tmp_path, "[conv] [connected] output=100")
    monkeypatch.setattr(darknet.weighted.Connected, "allocate", lambda self: bytearray(2**62))
    with pytest.raises(darknet.FormatError, match=r"layer 1 .*14,800 of .* cannot get that much memory"):
        darknet.load(cfg)
    monkeypatch.setattr("graphc.runtime.host_memory.total", lambda: 1000)
    with pytest.raises(darknet.FormatError, match=r"this machine has 1,000$"):
        darknet.load(cfg)


def test_a_backbone_loads_with_partial(tmp_path):
    net = darknet.load(written(tmp_path, "[conv] [conv]"), counting(tmp_path / "w", 5), partial=True)
    assert list(net[0].linear.weight.get_value().ravel()) == [1, 2, 3, 4]


def test_a_failed_save_leaves_the_old_file(tmp_path):
    cfg, path = written(tmp_path, "[conv]"), counting(tmp_path / "w", 5)
    before, net = path.read_bytes(), darknet.load(cfg, path)
    net[0].linear.weight.set_value(np.zeros((2, 4, 1, 1)))
    with pytest.raises(darknet.FormatError, match=r"linear.weight has shape \(2, 4, 1, 1\)"):
        net.save_weights(path)
    assert path.read_bytes() == before and sorted(os.listdir(tmp_path)) == ["net.cfg", "w"]
    with pytest.raises(FileNotFoundError, match="nowhere/w'"):
        net.save_weights(tmp_path / "nowhere" / "w")
