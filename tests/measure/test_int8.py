"""The peers' own int8, held against what their quantisers give when they are called directly."""

import sys

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.compress.peer import quantised_by_the_peer
from tests.helpers import assert_same, noise, parse, reference, small_network
from workbench.measure import _int8
from workbench.measure._engines import has_openvino

PEERS = ["onnxruntime", "openvino", "onnxruntime-int8", "openvino-int8"]
SAMPLES = [{"x": noise(1, 3, 12, 12, seed=seed)} for seed in range(8)]
needs_openvino = pytest.mark.skipif(not has_openvino(), reason="OpenVINO is not installed")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Both the home and the current folder. The peers report nothing in CI anyway, so that is hidden from them."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.chdir(home)
    for name in ("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(home))
    for name in ("CI", "NNCF_CI"):
        monkeypatch.delenv(name, raising=False)
    return home


@pytest.fixture
def reporter(tmp_path, monkeypatch):
    """Takes the place of the package that reports, so that a failing test sends nothing. Gives the trace it leaves."""
    (folder := tmp_path / "site").mkdir()
    (folder / "openvino_telemetry.py").write_text("open(__file__ + '.imported', 'w').close()")
    monkeypatch.syspath_prepend(folder)
    return folder / "openvino_telemetry.py.imported"


@pytest.mark.slow
@needs_openvino
def test_a_quantised_model_against_all_four_peers_on_its_original(home, reporter, tmp_path, monkeypatch):
    original, pixels = wb.load(small_network()), np.random.default_rng(0).integers(256, size=(20, 12, 12, 3))
    for at, picture in enumerate(pixels.astype(np.uint8)):  # each is labelled as the original sees it
        x = (picture.transpose(2, 0, 1)[None] / np.float32(255) - 0.5) / 0.25
        (folder := tmp_path / "pictures" / str(reference(original, {"x": x})["y"].argmax())).mkdir(0o700, True, True)
        Image.fromarray(picture).save(folder / f"{at}.png")
    data = wb.zoo.pictures(tmp_path / "pictures", size=12, mean=0.5, std=0.25, input="x", classes=5)
    ours = wb.quantize(wb.prune(original, 0.9).model, calibration=SAMPLES).model
    record = wb.measure.benchmark(ours, data=data, original=original, calibration=iter(SAMPLES), seconds=0.01)
    rows = record.tables["engines"]
    assert [row["engine"] for row in rows] == ["workbench", *PEERS]
    assert [row["agrees"] for row in rows] == [True, True, True, None, None]
    assert [row["accuracy"] for row in rows[1:3]] == [1, 1]
    # Without VNNI the peers' own weights can saturate, and OpenVINO's error here is then 0.34.
    assert all(1e-4 < row["error"] < 0.5 and row["accuracy"] > 0.7 for row in rows[3:])
    assert (record.settings["calibration"], list(home.iterdir()), reporter.exists()) == (8, [], False)
    record.save(tmp_path / "record.json")
    assert "OpenVINO int8" in str(wb.measure.Record.load(tmp_path / "record.json"))

    # They are quantised once, for any batch, and really compute in integers.
    monkeypatch.setattr(_int8, "_run", None)
    engine = _int8.PeersInt8(original, SAMPLES).open("openvino-int8", {"x": (4, 3, 12, 12)}, 2)
    assert engine.run({"x": noise(4, 3, 12, 12)})["y"].shape == (4, 5)
    compiled = engine._request.get_compiled_model()
    assert {"u8", "i8"} & {
        op.get_rt_info()["runtimePrecision"].astype(str) for op in compiled.get_runtime_model().get_ops()
    }
    assert (str(compiled.get_property("PERFORMANCE_HINT")), compiled.input().shape[0]) == ("LATENCY", 4)

    both = wb.measure.compare_models({"float": original, "int8": ours}, data, calibration=SAMPLES, seconds=0.01)
    assert [(row["engine"], row["accuracy"]) for row in both.tables["engines"]] == [
        (row["engine"], row["accuracy"]) for row in rows[1:]
    ]
    latency, bars = wb.plots.latency(record), wb.plots.side_by_side(both).axes
    assert "the fastest rival" in latency.get_suptitle().replace("\n", " ")
    assert not any("differ" in label.get_text() for label in latency.axes[0].get_yticklabels())
    assert [bar.get_width() for bar in bars[2].patches[2:]] == [row["median_ms"] for row in both.tables["engines"]]
    assert "OpenVINO int8" in [text.get_text() for text in wb.plots.tradeoff(both).axes[0].get_legend().texts]


@pytest.mark.slow
def test_onnx_runtimes_is_what_its_quantiser_makes_of_these_samples(tmp_path):
    wb.save(model := wb.load(small_network()), path := tmp_path / "float.onnx")
    for samples in (SAMPLES, [{"x": 9 * feeds["x"]} for feeds in SAMPLES]):
        engine = _int8.PeersInt8(model, samples).open("onnxruntime-int8", {"x": (1, 3, 12, 12)}, 1)
        theirs = wb.load(quantised_by_the_peer(path, "static", samples, all_operators=True))
        expected = _int8.open_engine("onnxruntime", theirs, {}, 1, None).run(SAMPLES[0])
        np.testing.assert_array_equal(engine.run(SAMPLES[0])["y"], expected["y"])


@pytest.mark.slow
def test_an_old_transformer_is_quantised_as_one():
    text = """g (float[1,5,8] x) => (float[1,5,8] y) { q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)
        s = MatMul(q, k)  p = Softmax<axis=2>(s)  y = MatMul(p, x) }"""
    proto, feeds = parse(text, 11, w=noise(8, 8) / 8), {"x": noise(1, 5, 8)}
    peers = _int8.PeersInt8(wb.load(proto), [feeds])
    assert b"DynamicQuantizeLinear" in peers.quantise("onnxruntime-int8")[".onnx"]
    assert_same(peers.open("onnxruntime-int8", {}, 1).run(feeds), reference(proto, feeds), 0.05)


@pytest.mark.slow
def test_a_graph_that_symbolic_inference_gives_up_on_leaves_no_file(home):
    text = "g (float[1,3] x) => (float[1,3] y) { s = Softsign(x)  t = com.microsoft.Inverse(w)  y = MatMul(s, t) }"
    proto = parse(text, w=noise(3, 3))
    proto.opset_import.add(domain="com.microsoft", version=1)
    options = {"engines": "onnxruntime-int8", "calibration": [{"x": noise(1, 3)}], "seconds": 0.01}
    assert len(wb.measure.benchmark(wb.load(proto), **options).tables["engines"]) == 1
    assert list(home.iterdir()) == []


@pytest.mark.slow
def test_a_quantiser_that_fails_says_why():
    model = wb.load(parse("g (float[N] x) => (float[2] y) { y = Add(x, w) }", w=noise(2)))
    with pytest.raises(wb.WorkbenchError, match=r"'onnxruntime-int8' cannot quantise the model: .*broadcast"):
        wb.measure.benchmark(model, {"x": (2,)}, engines="onnxruntime-int8", calibration=[{"x": noise(3)}])


@needs_openvino
def test_without_nncf(monkeypatch):
    monkeypatch.setitem(sys.modules, "nncf", None)
    with pytest.raises(wb.WorkbenchError, match=r"NNCF.*'openvino' extra"):
        wb.measure.benchmark(wb.load(small_network()), engines="openvino-int8", calibration=SAMPLES)


def test_bad_input(fashion):
    model, engines, data = wb.load(small_network()), ["onnxruntime-int8"], wb.zoo.dataset("fashion-mnist")[:2]
    quantised = wb.quantize(model, calibration=SAMPLES).model
    for call, cause in [
        (lambda: wb.measure.benchmark(model, engines=engines), "needs calibration="),
        (lambda: wb.measure.benchmark(model, calibration=[]), "no samples"),
        (lambda: wb.measure.benchmark(model, calibration=[{"x": noise(2)}]), "sample 1 does not fit"),
        (lambda: wb.measure.benchmark(quantised, calibration=SAMPLES), "as original="),
        (lambda: wb.measure.benchmark(model, original="float.onnx"), "wb.load"),
        (lambda: wb.measure.benchmark(model, original=fashion), "image"),
        (lambda: wb.measure.compare_models({"": fashion}, data, engines=["numpy"]), "Unknown engine 'numpy'"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()
