"""ONNX's drop-ins never read an array that means more than its numbers as if it did not."""

import concurrent.futures

import numpy as np
import pytest

pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
from onnx.reference import ReferenceEvaluator  # noqa: E402
from test_onnx import options, parse  # noqa: E402

from fastnn.compat.onnx import OPS, InferenceSession  # noqa: E402


def masked(values):
    return np.ma.array(values, mask=values == 900)


def in_metres(values):
    return pytest.importorskip("pint").Quantity(values, "m")


with_more_meaning = pytest.mark.parametrize(("wrap", "advice"), [(masked, "filled"), (in_metres, "m_as")])


def run(session, feed):
    return session.run(None, feed)[0]


def run_async(session, feed):
    done = concurrent.futures.Future()
    session.run_async(None, feed, lambda results, *_: done.set_result(results[0]), None)
    return done.result(30)


def run_bound(session, feed):
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"]), binding.bind_output("y")
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0]


in_every_way = pytest.mark.parametrize("way", [run, run_async, run_bound])
of_any_type = pytest.mark.parametrize(("element", "dtype"), [("float", "f4"), ("int64", "i8")])


def negation(element):
    return InferenceSession(
        parse(f"({element}[] x) => ({element}[] y) {{ y = Neg(x) }}"), options(intra_op_num_threads=2)
    )


@in_every_way
@of_any_type
@with_more_meaning
def test_a_feed_is_refused(way, element, dtype, wrap, advice):
    x = wrap(np.array([2, 4, 900], dtype))
    for given in (x, [x, x], (x,)):
        with pytest.raises(TypeError, match=advice):
            way(negation(element), {"x": given})


@in_every_way
@of_any_type
def test_a_feed_in_the_other_byte_order(way, element, dtype):
    x = np.arange(100_000).astype(np.dtype(dtype).newbyteorder())
    np.testing.assert_array_equal(way(negation(element), {"x": x}), -x)


@with_more_meaning
def test_a_sequence_and_a_weight_are_refused(wrap, advice):
    text = "(seq(float[N]) x, float[1] w) => (float[] y) { a = ConcatFromSequence<axis=0>(x)  y = Mul(a, w) }"
    session = InferenceSession(parse(text, weights={"w": np.float32([2])}))
    short, long = np.float32([900]), np.float32([2, 900])
    assert run(session, {"x": [short, long]}).tolist() == [1800, 4, 1800]
    for feed in ({"x": [short, wrap(long)]}, {"x": [long], "w": wrap(short)}):
        with pytest.raises(TypeError, match=advice):
            run(session, feed)


def test_strings_and_maps_pass():
    model = parse("""(map(string, float) x, string[2] s) => (float[] y, string[] t) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)  t = Identity(s) }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    session = InferenceSession(model)
    y, t = session.run(None, {"x": {"b": 2.0}, "s": ["c", "d"]})
    assert (y.tolist(), t.tolist()) == ([[0, 2]], ["c", "d"])
    with pytest.raises(TypeError, match="masked"):
        session.run(None, {"x": {"b": np.ma.masked}, "s": ["c", "d"]})


def test_labels_are_refused_on_a_second_input():
    x = pytest.importorskip("xarray").DataArray(np.float32([[1, 2], [3, 4]]), dims=("t", "x"))
    session = InferenceSession(parse("(float[2, 2] a, float[2, 2] b) => (float[] y) { y = Add(a, b) }"))
    assert run(session, {"a": x, "b": x.data}).tolist() == [[2, 4], [6, 8]]
    with pytest.raises(TypeError, match="labels"):
        run(session, {"a": x, "b": x.T})


def evaluator(node, element="float"):
    return ReferenceEvaluator(parse(f"({element}[] x) => ({element}[] y) {{ y = {node}(x) }}"), new_ops=OPS)


@of_any_type
@pytest.mark.parametrize(
    ("name", "expected"), [("Sum", 14), ("Mean", 7), ("Prod", 48), ("Min", 6), ("Max", 8), ("L2", 10)]
)
def test_a_reduction_honours_a_mask_and_refuses_a_unit(element, dtype, name, expected):
    x, reduction = np.array([6, 900, 8], dtype), evaluator(f"Reduce{name}", element)
    y = run(reduction, {"x": masked(x)})
    assert (y.tolist(), y.dtype) == ([expected], dtype)
    with pytest.raises(TypeError) as caught:
        run(reduction, {"x": in_metres(x)})
    assert "data.m_as" in str(caught.value.__cause__)  # the evaluator wraps every TypeError


@with_more_meaning
def test_lrn_refuses(wrap, advice):
    with pytest.raises(TypeError) as caught:
        run(evaluator("LRN<size=3>"), {"x": wrap(np.float32([[2, 900]]))})
    assert advice in str(caught.value.__cause__)
