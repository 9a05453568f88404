"""Small ONNX files against ONNX Runtime, and what is said about bad ones."""

import copy
import pickle

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper

import graphc
import graphc.tensor as T
from graphc import cli
from graphc.onnx import FormatError, UnsupportedError, load


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]> {text}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items()
    )
    return model


def agrees(model, calls, device=None):
    session, module = onnxruntime.InferenceSession(model.SerializeToString()), load(model)
    f = module.function(device=device)
    for values in calls:
        values = list(map(np.asarray, values))
        got, expected = f(*values), session.run(None, dict(zip(module.input_names, values, strict=True)))
        for a, b in zip(got if isinstance(got, list) else [got], expected, strict=True):
            assert_allclose(a, b, 1e-5, 1e-5, strict=True)
    return f


def floats(rng, *shapes):
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


@pytest.fixture
def dense(rng):
    text = """g (float[n, 4] x) => (float[n, 3] y) {
        h = Gemm(x, w, b)  scale = Identity(b)
        z = BatchNormalization(h, scale, b, mean, var)  clipped = Clip(z, low)  y = Mul(clipped, half) }"""
    w, b, mean = floats(rng, (4, 3), 3, 3)
    return parsed(text, w=w, b=b, mean=mean, var=mean**2, low=np.float32(-1), half=np.float32([0.5]))


def test_weights_are_parameters_and_statistics_and_settings_are_not(dense, rng):
    module = load(dense)
    assert set(module.named_parameters()) == {"w", "b", "scale"}
    assert set(module.state()) == {"w", "b", "scale", "mean", "var"}
    (x,) = floats(rng, (5, 4))
    expected = agrees(dense, [[x]])(x)
    for twin in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        assert_allclose(twin(x=x).eval(), expected)


def test_axes_that_vary_broadcast_when_they_are_1(device, rng):
    model = parsed("g (float[a, b] x, float[c, d] y) => (float[?, ?] z) { s = Add(x, y)  z = Mul(s, y) }")
    shapes = [[(3, 4), (3, 4)], [(1, 4), (3, 1)], [(3, 1), (1, 1)], [(0, 4), (1, 4)]]
    f = agrees(model, [floats(rng, *pair) for pair in shapes], device)
    with pytest.raises(graphc.ShapeError, match="the model, node s, in Add"):
        f(*floats(rng, (3, 4), (2, 4)))


def test_arithmetic_on_shapes_needs_no_step_of_its_own(rng):
    text = """g (float[a, b, 6] x) => (float[?, ?, ?] y) {
        s = Shape(x)  narrow = Cast<to = 6>(s)  wide = Cast<to = 7>(narrow)  q = Div(wide, by)  m = Mod(s, by)
        open = Equal(q, minus)  t = Where(open, s, q)  u = Mul(t, times)  v = Add(u, m)
        r = Reshape(x, v)  y = Exp(r) }"""
    model = parsed(text, by=[1, 1, 3], minus=-1, times=[1, 3, 1])
    f = agrees(model, [floats(rng, shape) for shape in [(2, 5, 6), (3, 1, 6)]], "cpu")
    assert len(f.latest_plan().steps) == 1


def test_slices_whose_bounds_change_sign_with_the_size(rng):
    text = """g (float[n] x) => (int64[1] count, float[?] y) {
        n = Shape(x)  start = Sub(n, five)  tail = Slice(x, start, far)  count = Shape(tail)
        y = Slice(x, before, least, zero, back) }"""
    model = parsed(text, five=[5], far=[2**63 - 1], before=[-4], least=[-(2**63)], zero=[0], back=[-1])
    agrees(model, [floats(rng, n) for n in (9, 5, 3, 2)])


def test_a_while_loop_with_a_state_that_grows_and_a_branch(device, rng):
    text = """g (float[n] x, float limit, bool go) => (float[?] grown, float[?] totals) {
        grown, totals = Loop<body = b (int64 i, bool on, float[?] s)
                => (bool more, float[?] next, float total) {
            odd = Mod(i, two)  is_odd = Cast<to = 9>(odd)
            part = If<then_branch = t () => (float[?] p) { p = Abs(x) },
                      else_branch = e () => (float[?] q) { q = Mul(s, s) }>(is_odd)
            next = Concat<axis = 0>(s, part)  size = Size(next)  total = Cast<to = 1>(size)
            more = Less(total, limit) }>("", go, x) }"""
    (x,) = floats(rng, 2)
    agrees(
        parsed(text, two=2),
        [[x, np.float32(15), True], [x, np.float32(1), True], [x, np.float32(9), False]],
        device,
    )


def test_a_while_loop_of_one_shape_needs_no_room_for_every_step(device, rng):
    text = """g (float[3] x) => (float[3] y, float[?, 3] all) {
        y, all = Loop<body = b (int64 i, bool on, float[3] s) => (bool more, float[3] next, float[3] row) {
            next = Add(s, s)  row = Neg(s)  length = ReduceL1<keepdims = 0>(next)  more = Less(length, limit)
        }>(most, go, x) }"""
    agrees(parsed(text, most=2**63 - 1, go=True, limit=np.float32(500)), [floats(rng, 3)], device)


def test_a_scan_and_a_local_function_have_gradients(rng):
    text = """g (float[2] h, float[2, t] x) => (float[2] last, float[2, t] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], body = b (float[2] s, float[2] e) => (float[2] next, float[2] row) {
                next = own.Mix<slope = 0.3>(s, e)  row = Mul(next, w) }>(h, x) }
        <domain: "own", opset_import: ["": 18]>
        Mix <slope> (a, b) => (c) { p = Mul(a, b)  c = LeakyRelu<alpha: float = @slope>(p) }"""
    model, values = parsed(text, w=floats(rng, 2)[0]), floats(rng, 2, (2, 4))
    agrees(model, [values])
    graphc.gradient.verify_grad(lambda *x: load(model)(*x)[1], values, rng=np.random.RandomState(0), eps=1e-3)


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (9, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 0], mode = "reflect">(x)'),
        (9, "y = Softmax(x)"),
        (9, "y = Clip<max = 0.5>(x)"),
        (9, 'y = Upsample<mode = "linear">(x, scales)'),
        (9, "y, at = TopK<k = 2>(x)"),
        (9, "a = Elu(x)  b = HardSigmoid(a)  y = Selu(b)"),
        (10, "y = Resize(x, scales)"),
        (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (11, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w)'),
        (11, 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)'),
        (11, 'y = MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [3, 2], strides = [2, 2]>(x)'),
        (12, "a = Unsqueeze<axes = [0]>(x)  b = ReduceSum<axes = [1]>(a)  y = Squeeze<axes = [0]>(b)"),
        (
            13,
            'y = Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(x, "", scales)',
        ),
        (13, "s = SplitToSequence<axis = 1>(x)  t = SequenceErase(s)  y = ConcatFromSequence<axis = 2>(t)"),
    ],
)
def test_older_opsets_at_sizes_that_vary(rng, opset, nodes):
    weights = {"scales": np.float32([1, 1, 1.5, 2]), "w": floats(rng, (4, 4, 3, 3))[0]}
    model = parsed(f"g (float[n, 4, h, v] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset, **weights)
    agrees(model, [floats(rng, shape) for shape in [(2, 4, 6, 7), (1, 4, 5, 4)]])


def test_resizing_rounds_in_float32(device, rng):
    text = """g (float[1, 1, h, w] x) => (float[1, 1, ?, ?] y, float[1, 1, ?, ?] z) {
        scales = Concat<axis = 0>(ones, factors)  y = Resize(x, "", scales)
        z = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, "", "", sizes)
    }"""
    model = parsed(text, ones=np.float32([1, 1]), factors=np.float32([0.7, 1.3]), sizes=[1, 1, 18, 18])
    agrees(model, [floats(rng, (1, 1, n, n)) for n in (10, 14)], device)
    assert not load(model).parameters()


def test_a_length_that_is_worked_out_expands(rng):
    text = """g (float[n] x, float[m] w) => (float[?] y) {
        t = Slice(x, one, far)  s = Shape(w)  y = Expand(t, s) }"""
    agrees(parsed(text, one=[1], far=[2**62]), [floats(rng, 2, 5), floats(rng, 6, 5)])


def test_a_selection_may_be_empty(device):
    text = """g (float[n] x) => (int64[1] k, float[?] best, float[1] most, float[?] first) {
        chosen = Greater(x, zero)  kept = Compress(x, chosen)  count = Shape(kept)  k = Min(count, one)
        best, at = TopK(kept, k)  most = ReduceMax(kept)  first = Slice(kept, start, one) }"""
    model = parsed(text, zero=np.float32(0), one=[1], start=[0])
    agrees(model, [[np.float32([1, -2, 3])], [np.float32([-1, -2])]], device)


def test_a_wholly_masked_row_has_a_finite_gradient(device, rng):
    text = """g (float[2, 3] q, float[3, 3] v, float[2, 3] mask) => (float[2, 3] y) {
        s = MatMul(q, v)  t = Add(s, mask)  p = Softmax(t)  bad = IsNaN(p)  w = Where(bad, zero, p)
        y = MatMul(w, v) }"""
    model = parsed(text, zero=np.float32(0))
    values = [*floats(rng, (2, 3), (3, 3)), np.float32([[0, 0, -np.inf], [-np.inf] * 3])]
    agrees(model, [values], device)
    inputs = (module := load(model)).inputs()
    slope = graphc.function(inputs, graphc.grad(module(*inputs).sum(), inputs[0]), device=device)(*values)
    assert np.isfinite(slope).all() and slope[0].any() and not slope[1].any()


def test_a_constant_that_was_saved_does_not_train(tmp_path):
    x, w = T.fvector("x"), graphc.shared(np.float32([1, 2]), "w")
    graphc.onnx.save(graphc.function([x], x * w + np.float32([3, 4])), tmp_path / "f.onnx")
    assert list(load(tmp_path / "f.onnx").named_parameters()) == ["w"]


def test_all_that_is_lacking_is_listed_at_once():
    text = """g (float[2] x, string[2] s) => (float[2] y) {
        a = own.Magic(x)  b = own.Magic(a)  c = Multinomial(b)  y = Newfangled(c) }"""
    with pytest.raises(UnsupportedError) as caught:
        load(parsed(text))
    for part in ("own.Magic: 2 uses, such as a", "Multinomial", "Newfangled", "type string"):
        assert part in str(caught.value)


def test_wrong_inputs_are_named(dense, rng):
    module = load(dense)
    for inputs, message in [
        ([], "takes the inputs x"),
        ([T.fvector("v")], r"input x \(shape \(n, 4\)\): it has 2 dimensions, but `v` has 1"),
        ([T.dmatrix("m")], "it is float32, but `m` is float64"),
    ]:
        with pytest.raises(graphc.GraphTypeError, match=message):
            module(*inputs)
    with pytest.raises(graphc.ShapeError, match=r"input x, in shape \(n, 4\)"):
        module.function()(*floats(rng, (2, 5)))


def test_damaged_files_get_a_format_error(dense, tmp_path):
    whole, path = dense.SerializeToString(), tmp_path / "damaged.onnx"
    dense.graph.initializer[0].raw_data = bytes(5)
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content in (b"", pointer, whole[: len(whole) // 2], dense.SerializeToString()):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"damaged\.onnx is not a valid ONNX model"):
            load(path)


def test_external_data_must_be_whole_and_in_the_models_folder(dense, rng, tmp_path):
    (path := tmp_path / "inner/model.onnx").parent.mkdir()
    expected = load(dense).state_dict()
    onnx.save(dense, path, save_as_external_data=True, location="data", size_threshold=0)
    np.testing.assert_equal(load(path).state_dict(), expected)
    data = (path.parent / "data").read_bytes()
    (tmp_path / "data").write_bytes(data)
    (path.parent / "short").write_bytes(data[:9])
    (path.parent / "link").symlink_to(tmp_path / "data")
    for location in ("../data", str(tmp_path / "data"), "link", "absent", "short"):
        dense.graph.initializer[0].external_data[0].value = location
        path.write_bytes(dense.SerializeToString())
        with pytest.raises(FormatError, match=r"model\.onnx"):
            load(path)


def test_the_command_line_inspects_and_times_a_file(dense, tmp_path, capsys):
    onnx.save(dense, path := str(tmp_path / "dense.onnx"))
    cli.main(["inspect", path, "--target=sm_90", "--shape=7,4"])
    assert "float32(7, 3)" in (plan := capsys.readouterr().out) and "dense.onnx, node h" in plan
    cli.main(["inspect", path, "--html", str(tmp_path / "page.html")])
    assert "dense.onnx, node y" in (tmp_path / "page.html").read_text("utf-8")
    cli.main(["bench", path, "--device=cpu", "--calls=2"])
    assert "ms a call, the median of 2" in (profile := capsys.readouterr().out) and "MatMul" in profile
    (cfg := tmp_path / "net.cfg").write_text(
        "[net]\nwidth=8\nheight=6\nchannels=3\n[convolutional]\nfilters=5\n"
    )
    cli.main(["inspect", str(cfg), "--target=cpu"])
    assert "(1, 5, 6, 8)" in capsys.readouterr().out
    for words, message in [
        ([path, "--shape=z=1"], "no input z"),
        ([path, "--shape=1,5"], "--shape"),
        (["absent.onnx"], "absent"),
    ]:
        with pytest.raises(SystemExit, match=message):
            cli.main(["inspect", *words])
