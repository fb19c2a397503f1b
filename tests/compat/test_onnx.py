from fractions import Fraction

import numpy as np
import pytest
from arrays import random

from fastnn import _reference

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
from onnx.reference import ReferenceEvaluator  # noqa: E402

from fastnn.compat.onnx import OPS, InferenceSession  # noqa: E402


def parse(text, opset=18, weights=None, ir_version=9):
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["" : {opset}]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in (weights or {}).items())
    return model


def assert_agree(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        assert (result.dtype, result.shape) == (reference.dtype, reference.shape)
        np.testing.assert_allclose(result, reference, rtol=1e-4, atol=1e-5)


def runtime(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("operator", ["Sum", "Mean", "Prod", "Min", "Max", "L2"])
@pytest.mark.parametrize("opset", [11, 13, 18, 20])
@pytest.mark.parametrize(("axes", "noop"), [([0, -1], 0), ([1], 1), (None, 0), ([], 0), ([], 1), (None, 1)])
@pytest.mark.parametrize("element", ["float", "int32"])
def test_reductions(operator, opset, axes, noop, element):
    is_input = opset >= (13 if operator == "Sum" else 18)
    for keepdims, shape in [(0, (2, 3, 2)), (1, (2, 3, 2)), (1, (2, 0, 2))]:
        if 0 in shape and (element != "float" or operator == "Mean"):
            continue  # which the standard leaves open
        attributes = f"keepdims={keepdims}" + (
            f", noop_with_empty_axes={noop}" if is_input else f", axes={axes}" * bool(axes)
        )
        weights = {"axes": np.array(axes, "i8")} if is_input and axes is not None else {}
        model = parse(
            f"({element}[] x) => ({element}[] y) {{ y = Reduce{operator}<{attributes}>(x{', axes' * bool(weights)}) }}",
            opset,
            weights,
        )
        feed = {"x": (random(shape) * 3).astype("f4" if element == "float" else "i4")}
        assert_agree(ReferenceEvaluator(model, new_ops=OPS).run(None, feed), runtime(model).run(None, feed))


def test_lrn():
    text, feed = "(float[] x) => (float[] y) {{ y = LRN<size={}, alpha=0.5>(x) }}", {"x": random((2, 7, 3, 4))}
    model = parse(text.format(3))
    assert_agree(ReferenceEvaluator(model, new_ops=OPS).run(None, feed), runtime(model).run(None, feed))
    model, feed = parse(text.format(4)), {"x": feed["x"][0]}  # neither of which ONNX Runtime takes
    for session in (ReferenceEvaluator(model, new_ops=OPS), InferenceSession(model)):
        assert_agree(session.run(None, feed), [_reference.lrn(feed["x"], 4, axis=1, alpha=0.5, origin=-1)])


X = "float[N, 4, 6, 6]"
GRAPHS = {
    "no LRN": f"({X} x) => ({X} y) {{ y = Conv(x, w) }}",
    "only LRN": f"({X} x) => ({X} y) {{ y = LRN<size=3>(x) }}",
    "branches": f"""({X} x) => ({X} y, {X} b, float[] a) {{
        a = Conv(x, w)  b = LRN<size=3, alpha=1.0>(a)  c = LRN<size=5, alpha=2.0>(x)  d = Conv(b, w)
        e = LRN<size=3, bias=2.0>(d)  f = LRN<size=3, alpha=1.0>(e)  dead = LRN<size=3>(c)  y = Sum(a, c, f, x) }}""",
    "constants": f"""({X} x) => ({X} y, float[] v) {{
        v = Mul(w, w)  a = Conv(x, v)  b = LRN<size=3, alpha=1.0>(a)  u = LRN<size=3, alpha=1.0>(w)  t = Add(u, v)
        y = Conv(b, t) }}""",
    "a weight that is an input": f"({X} x, float[4, 4, 1, 1] w) => ({X} y) {{ a = LRN<size=3>(x)  y = Conv(a, w) }}",
    "shapes, sequences and bodies": f"""({X} x) => ({X} y) {{
        s = Shape(x)  q = SequenceConstruct(x, x)  m = ReduceMax<keepdims=0>(x)  a = LRN<size=3, alpha=1.0>(x)
        zero = Constant<value_int=0>()  yes = Equal(m, m)  first = SequenceAt(q, zero)  r = Reshape(a, s)
        p = SequenceInsert(q, a)  second = SequenceAt(p, zero)
        y = If(yes)<then_branch = t () => (float[] o) {{ o = Sum(r, first, second, m) }},
                    else_branch = e () => (float[] o) {{ o = Neg(x) }}> }}""",
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("form", ["proto", "bytes", "path"])
def test_sessions(tmp_path, monkeypatch, name, form):
    model = source = parse(GRAPHS[name], weights={"w": random((4, 4, 1, 1))})
    theirs = runtime(model)
    if form == "path":
        onnx.save(model, source := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    session = InferenceSession(model.SerializeToString() if form == "bytes" else source)
    assert not any(node.op_type == "LRN" for stage, _ in session._stages for node in stage.nodes)
    for batch in (1, 3):
        feed = {"x": random((batch, 4, 6, 6))} | (
            {"w": random((4, 4, 1, 1), seed=1)} if "input" in name and batch == 3 else {}
        )
        assert_agree(session.run(None, feed), theirs.run(None, feed))
        assert_agree(session.run(["y"], feed), theirs.run(["y"], feed))
    described = [[(v.name, v.type, v.shape) for v in (*s.get_inputs(), *s.get_outputs())] for s in (session, theirs)]
    assert described[0] == described[1]


@pytest.mark.parametrize(
    ("outputs", "feed", "error"),
    [
        (None, {}, ValueError),
        (["z"], {"x": random((1, 4, 6, 6))}, ValueError),
        (None, {"x": random((1, 5, 6, 6))}, ValueError),
        (None, {"x": random((1, 4, 6, 6), "f8")}, TypeError),
        (None, {"x": np.full((1, 4, 6, 6), "word").tolist()}, TypeError),
        (None, {"x": np.full((1, 4, 6, 6), 1j).tolist()}, TypeError),
    ],
)
def test_bad_runs(outputs, feed, error):
    with pytest.raises(error):
        InferenceSession(parse(GRAPHS["only LRN"])).run(outputs, feed)


def test_a_feed_may_be_anything_like_a_dict_of_anything_like_numbers():
    class Feed:
        def keys(self):
            return ["x"]

        def __iter__(self):
            return iter(self.keys())

        def __getitem__(self, name):
            return np.full((1, 4, 6, 6), Fraction(1, 2)).tolist()

    model = parse(GRAPHS["only LRN"])
    expected = runtime(model).run(None, {"x": np.full((1, 4, 6, 6), 0.5, "f4")})
    assert_agree(InferenceSession(model).run(iter(["y"]), Feed()), expected)
