import concurrent.futures
import os
import pickle
import re
import subprocess
import sys
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from arrays import assert_same_bits, random
from interpreters import needs_linux, output

import fastnn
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


def options(**settings):
    made = onnxruntime.SessionOptions()
    for name, value in settings.items():
        setattr(made, name, value)
    return made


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
        if onnxruntime.__version__.startswith("1.17.") and (0 in shape or (is_input and noop and not axes)):
            pytest.skip("this ONNX Runtime departs from the standard here")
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
    "a length of -1": "(float[-1, 4, 6, 6] x) => (float[] y) { a = LRN<size=3>(x)  y = Conv(a, w) }",
    "a negative bias, which fastnn refuses": f"({X} x) => ({X} y) {{ y = LRN<size=3, alpha=9.0, bias=-0.0001>(x) }}",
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
@pytest.mark.parametrize("form", ["proto", "bytes", "path", "text", "ort"])
def test_sessions(tmp_path, name, form):
    model = source = parse(GRAPHS[name], weights={"w": random((4, 4, 1, 1))})
    theirs = runtime(model)
    if form == "path":
        onnx.save(model, source := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    if form == "text":
        onnx.save(model, source := tmp_path / "model.txtpb")
    if form == "ort":
        source = str(tmp_path / "model.ort")
        onnxruntime.InferenceSession(model.SerializeToString(), options(optimized_model_filepath=source))
        theirs = onnxruntime.InferenceSession(source)
    session = InferenceSession(model.SerializeToString() if form == "bytes" else source)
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


ONLY_LRN = parse(GRAPHS["only LRN"]).SerializeToString()
WITH_A_NAN = np.where(np.arange(4)[:, None, None] == 0, np.nan, np.ones((1, 4, 6, 6), "f4"))


def is_fastnns(run):
    """ONNX Runtime's own LRN spreads a NaN over all channels."""
    return bool(np.isfinite(run(WITH_A_NAN)[0, 2:]).all())


def through_run(session):
    return lambda x: session.run(None, {"x": x})[0]


def test_every_way_to_run_takes_our_kernel():
    session = InferenceSession(path_or_bytes=ONLY_LRN, providers=["CPUExecutionProvider"], provider_options=[{}])
    as_value = onnxruntime.OrtValue.ortvalue_from_numpy

    def bound(x):
        binding = session.io_binding()
        binding.bind_cpu_input("x", x), binding.bind_output("y")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    def later(x):
        done = concurrent.futures.Future()
        threaded = InferenceSession(ONLY_LRN, options(intra_op_num_threads=2))
        threaded.run_async(None, {"x": x}, lambda results, *_: done.set_result(results[0]), None)
        return done.result(30)

    assert isinstance(session, onnxruntime.InferenceSession)
    assert session.get_modelmeta().graph_name == "graph"
    assert is_fastnns(bound) and is_fastnns(later)
    assert is_fastnns(lambda x: session.run_with_ort_values(None, {"x": as_value(x)})[0].numpy())
    for form in (as_value, np.ndarray.tolist, lambda x: x.astype(">f4"), memoryview):
        assert is_fastnns(lambda x, form=form: session.run(None, {"x": form(x)})[0])
    session.set_providers(["CPUExecutionProvider"])
    assert is_fastnns(through_run(session))


def test_options_serve_again_and_a_plain_session_stays_plain():
    shared = options()
    kinds = [InferenceSession, onnxruntime.InferenceSession] * 2
    sessions = [kind(ONLY_LRN, shared) for kind in kinds]
    sessions.append(InferenceSession(ONLY_LRN, sessions[0].get_session_options()))
    assert [is_fastnns(through_run(session)) for session in sessions] == [True, False, True, False, True]


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_an_optimised_model_serves_with_and_without_fastnn(tmp_path, suffix):
    InferenceSession(ONLY_LRN, options(optimized_model_filepath=(path := str(tmp_path / f"model.{suffix}"))))
    assert [is_fastnns(through_run(kind(path))) for kind in (InferenceSession, onnxruntime.InferenceSession)] == [
        True,
        False,
    ]


SCALER = "ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>"
WITHOUT_THE_DEFAULT_DOMAIN = {
    "no LRN": f"g ({X} x) => ({X} y) {{ y = {SCALER}(x) }}",
    "LRN as a word": f"""g ({X} x) => ({X} y, string[] word) {{ y = {SCALER}(x)
        word = ai.onnx.ml.LabelEncoder<keys_floats = [1.0], values_strings = ["one"], default_string = "LRN">(x) }}""",
    "LRN": f"g ({X} x) => ({X} y) {{ a = {SCALER}(x)  y = LRN<size=3>(a) }}",
    "LRN in a function": f"""g ({X} x) => ({X} y) {{ y = local.norm(x) }}
        <domain: "local", opset_import: ["" : 13]> norm (x) => (y) {{ y = LRN<size=3>(x) }}""",
}


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
@pytest.mark.parametrize("name", WITHOUT_THE_DEFAULT_DOMAIN)
@pytest.mark.parametrize("kind", [InferenceSession, onnxruntime.InferenceSession], ids=["ours", "plain"])
def test_what_is_saved_loads_in_a_plain_session_whatever_the_options_served_before(tmp_path, kind, name, suffix):
    header = '<ir_version: 9, opset_import: ["ai.onnx.ml" : 2, "local" : 1]>'
    model, used = onnx.parser.parse_model(header + WITHOUT_THE_DEFAULT_DOMAIN[name]), options()
    feed = {"x": random((1, 4, 6, 6))}
    assert is_fastnns(through_run(InferenceSession(ONLY_LRN, used)))
    used.optimized_model_filepath = str(tmp_path / f"model.{suffix}")
    session = kind(model.SerializeToString(), used)
    for one in (session, onnxruntime.InferenceSession(used.optimized_model_filepath)):
        assert_agree(one.run(["y"], feed), runtime(model).run(["y"], feed))


@pytest.mark.parametrize("contents", [b"", b"\x22\x03LRN\xff", ONLY_LRN[:-9], ONLY_LRN + b"\x0d"], ids=range(4))
def test_a_damaged_model_gives_the_peers_error(tmp_path, contents):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    for source in (path, tmp_path / "missing.onnx"):
        with pytest.raises(Exception) as theirs:
            onnxruntime.InferenceSession(source)
        with pytest.raises(theirs.type):
            InferenceSession(source)


def test_the_options_hold_for_a_session_with_our_kernel(tmp_path):
    given = options(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"), intra_op_num_threads=3)
    given.add_free_dimension_override_by_name("N", 1)
    session = InferenceSession(ONLY_LRN, given)
    assert is_fastnns(through_run(session))
    assert (session.get_inputs()[0].shape[0], session.get_session_options().intra_op_num_threads) == (1, 3)
    assert [Path(session.end_profiling())] == list(tmp_path.iterdir()) and given.enable_profiling


def test_options_that_hold_a_provider():
    if not hasattr(onnxruntime, "get_ep_devices"):
        pytest.skip("this ONNX Runtime's options hold no providers")
    cpus = [one for one in onnxruntime.get_ep_devices() if one.ep_name == "CPUExecutionProvider"]
    (given := options()).add_provider_for_devices(cpus, {})
    assert is_fastnns(through_run(InferenceSession(ONLY_LRN, given)))


def test_options_that_insist_on_a_format(tmp_path):
    onnxruntime.InferenceSession(ONLY_LRN, options(optimized_model_filepath=str(path := tmp_path / "model.ort")))
    (given := options()).add_session_config_entry("session.load_model_format", "ORT")
    assert is_fastnns(through_run(InferenceSession(path.read_bytes(), given)))


CUSTOM_OPERATOR = """
    #include "ort_api.h"
    extern "C" ort::Status RegisterCustomOps(OrtSessionOptions* options, const ort::ApiBase* base) {
        static ort::CustomOp op{ort::VERSION};
        op.GetName = [](const ort::CustomOp*) { return "Nothing"; };
        op.GetExecutionProviderType = [](const ort::CustomOp*) { return "CPUExecutionProvider"; };
        op.GetInputTypeCount = op.GetOutputTypeCount = [](const ort::CustomOp*) { return size_t(0); };
        op.CreateKernelV2 = [](auto, auto, auto, auto) { return ort::Status(); };
        op.KernelComputeV2 = [](auto, auto) { return ort::Status(); };
        op.KernelDestroy = [](void*) {};
        OrtCustomOpDomain* domain;
        const ort::Api* api = base->GetApi(ort::VERSION);
        api->CreateCustomOpDomain("mine", &domain), api->CustomOpDomain_Add(domain, &op);
        return api->AddCustomOpDomain(options, domain);
    }
"""


@needs_linux
def test_our_kernel_runs_beside_the_callers_own_operators(tmp_path):
    headers, library = Path(fastnn.__file__).parent / "compat/onnx", str(tmp_path / "mine.so")
    if not (headers / "ort_api.h").exists():
        pytest.skip("a built package has no headers")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-shared", "-fPIC", f"-I{headers}", "-o", library]
    subprocess.run([*command, "-xc++", "-"], input=CUSTOM_OPERATOR, text=True, check=True)
    model = parse(GRAPHS["only LRN"])
    model.graph.node.add(op_type="Nothing", domain="mine")
    model.opset_import.add(domain="mine", version=1)
    (given := options()).register_custom_ops_library(library)
    assert is_fastnns(through_run(InferenceSession(model, given)))


def test_a_node_in_a_body_takes_our_kernel():
    text = f"""({X} x) => ({X} y) {{ s = Size(x)  yes = Equal(s, s)
        y = If(yes)<then_branch = t () => (float[] o) {{ o = LRN<size=3>(x) }},
                    else_branch = e () => (float[] o) {{ o = Neg(x) }}> }}"""
    assert is_fastnns(through_run(InferenceSession(parse(text))))


def test_weights_given_in_the_options():
    weights, feed = random((4, 4, 1, 1)), {"x": random((1, 4, 6, 6))}
    model = parse(GRAPHS["branches"], weights={"w": weights})
    expected, given = runtime(model).run(None, feed), options()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "nowhere.bin")
    model.graph.initializer[0].ClearField("raw_data")
    given.add_external_initializers(["w"], [value := onnxruntime.OrtValue.ortvalue_from_numpy(weights)])
    assert_agree(InferenceSession(model, given).run(None, feed), expected)
    assert value.shape() == [4, 4, 1, 1]


@pytest.mark.parametrize(("element", "dtype"), [("float", "f4"), ("float16", "f2"), ("double", "f8")])
@pytest.mark.parametrize("size", [5, 41])
def test_the_bits_are_those_of_the_core_on_any_threads(element, dtype, size):
    model = parse(f"({element}[] x) => ({element}[] y) {{ y = LRN<size={size}, alpha=0.5>(x) }}")
    arrays = [random(shape, dtype) for shape in [(3, 50, 40, 41), (2, 7), (0, 3, 2), (1, 96, 9, 9, 9)]]
    arrays[0][0, 0, 0, 0] = np.finfo(dtype).max  # which a second pass repairs
    for threads in (1, 3):
        session = InferenceSession(model, options(intra_op_num_threads=threads))
        with concurrent.futures.ThreadPoolExecutor(4) as callers:
            for x, y in zip(arrays * 3, callers.map(through_run(session), arrays * 3), strict=True):
                assert_same_bits(y, fastnn.lrn(x, size, axis=1, alpha=0.5))


def chain(length):
    nodes = "  ".join(f"v{i + 1} = LRN<size=3>(v{i})" for i in range(length))
    return parse(f"(float[1, 64, 40, 40] v0) => (float[] v{length}) {{ {nodes} }}").SerializeToString()


@needs_linux
def test_a_session_has_no_more_threads_than_the_peers():
    def new_threads(kind):
        before = set(os.listdir("/proc/self/task"))
        session = kind(chain(50), options(intra_op_num_threads=2))
        session.run(None, {"v0": random((1, 64, 40, 40))})
        return len(set(os.listdir("/proc/self/task")) - before)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which has started no OpenMP workers yet
        assert list(thread.map(new_threads, [onnxruntime.InferenceSession, InferenceSession])) == [1, 1]


def test_nodes_do_not_wait_for_the_gil():
    session, feed = InferenceSession(chain(100), options(intra_op_num_threads=1)), {"v0": random((1, 64, 40, 40))}
    session.run(None, feed)
    runner, interval = threading.Thread(target=session.run, args=(None, feed)), sys.getswitchinterval()
    sys.setswitchinterval(0.1)  # so that the nodes would take 10 s
    try:
        start = time.perf_counter()
        runner.start()
        while runner.is_alive():
            pass
    finally:
        sys.setswitchinterval(interval)
    assert time.perf_counter() - start < 5


@pytest.mark.parametrize("mode", ["ORT_SEQUENTIAL", "ORT_PARALLEL"])
def test_python_exits_while_a_daemon_thread_meets_new_shapes(mode):
    """In one endless run, since ONNX Runtime itself aborts if a run returns to a Python that is exiting."""
    graph = """(float[1, 3, 1, 1000] x, int64 turns) => (int64 last) {
        last = Loop(turns, , turns)<body = b (int64 i, bool go, int64 before) => (bool on, int64 size) {
            most = Constant<value_ints = [999]>()  start = Mod(i, most)  end = Constant<value_ints = [1000]>()
            axis = Constant<value_ints = [3]>()  part = Slice(x, start, end, axis)
            y = LRN<size=3>(part)  size = Size(y)  on = Identity(go) }> }"""
    code = f"""
        import os, threading, time, numpy as np, onnxruntime
        from fastnn.compat.onnx import InferenceSession

        class SlowToEnd:
            def __del__(self, sleep=time.sleep, leave=os._exit):
                sleep(0.2)
                leave(0)  # before ONNX Runtime frees its types under its own run

        options = onnxruntime.SessionOptions()
        options.execution_mode = onnxruntime.ExecutionMode.{mode}
        session = InferenceSession({parse(graph).SerializeToString()}, options)
        feed = dict(x=np.ones((1, 3, 1, 1000), "f4"), turns=np.array(2))
        print(*session.run(None, feed), flush=True)
        threading.Thread(target=session.run, args=(None, feed | dict(turns=np.array(2**60))), daemon=True).start()
        time.sleep(0.2)
        last = SlowToEnd()
    """
    assert output(code) == "2997"


def test_a_session_serves_any_thread_in_an_exit_handler():
    model = parse(f"({X} x) => ({X} y) {{ y = LRN<size=4>(x) }}").SerializeToString()
    code = f"""
        import atexit, queue, threading, numpy as np
        batches, results = queue.Queue(), queue.Queue()

        def run(batch):
            x = np.arange(batch * 144, dtype="f4").reshape(batch, 4, 6, 6)
            expected = fastnn.lrn(x, 4, axis=1, origin=-1)
            return np.allclose(session.run(None, dict(x=x))[0], expected, rtol=2e-6, atol=0)

        @atexit.register  # before fastnn's, so it runs later
        def finish():
            batches.put(2)
            print(run(1), results.get(timeout=30))

        import fastnn.compat.onnx
        session = fastnn.compat.onnx.InferenceSession({model})
        threading.Thread(target=lambda: results.put(run(batches.get())), daemon=True).start()
    """
    assert output(code) == "True True"


def test_an_error_is_the_peers_and_a_built_in_one():
    invalid = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument
    with pytest.raises(invalid) as caught:
        InferenceSession(ONLY_LRN).run(None, {"x": random((1, 5, 6, 6))})
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, ValueError) and isinstance(error, invalid) and "invalid dimensions" in str(error)
    with pytest.raises(ValueError, match="alpha"):
        InferenceSession(parse(f"({X} x) => ({X} y) {{ y = LRN<size=3, alpha=-1.0>(x) }}"))


def test_our_declarations_match_the_real_header():
    ours = Path(fastnn.__file__).parent / "compat/onnx/ort_api.h"
    real = next(Path(__file__).parents[2].glob("build/onnxruntime/**/onnxruntime_c_api.h"), None)
    if real is None or not ours.exists():
        pytest.skip("needs a checkout, where `make test` fetches ONNX Runtime's header if it finds micromamba")
    checks = [
        f"CHECK({name}, {member})"
        for name, body in re.findall(r"struct (\w+) \{(.*?)\};", ours.read_text("utf-8"), re.DOTALL)
        for member in re.findall(r"(?m)^    \S[^(;]*\(\*(\w+)\)", body)
    ]
    assert len(checks) == 26
    program = f'#include "{real}"\n#include "{ours}"\n#include "same_layout.hpp"\n' + "\n".join(checks)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", f"-I{Path(__file__).parent}", "-xc++", "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
