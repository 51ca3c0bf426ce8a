import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import assert_same, feeds_for, noise, parse, reference, small_network, weights_of

LAYERS = {
    "Conv(x, w)": ("1,16,5,5", (8, 16, 3, 3)),
    "MatMul(x, w)": ("1,16", (16, 8)),
    "Gemm<transB=1>(x, w)": ("1,16", (8, 16)),
}


def pruned_rows(layer, calibrate, *arguments, **options):
    """As [output channel, input channel, tap], before and after."""
    x, shape = LAYERS[layer]
    proto = parse(f"g (float[{x}] x) => (y) {{ y = {layer} }}", w=noise(*shape))
    calibration = [feeds_for(proto, seed=seed) for seed in range(20)] if calibrate else None
    result = wb.prune(wb.load(proto), *arguments, layers="all", calibration=calibration, **options)
    weights = noise(*shape), weights_of(result.model)["w"]
    return [(w.T if "MatMul" in layer else w).reshape(8, 16, -1) for w in weights]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize("block", [2, 4])
def test_blocks_go_whole(layer, calibrate, block):
    before, after = pruned_rows(layer, calibrate, 0.75, pattern=f"{block}x1", scope="global")
    kept = (after != 0).reshape(-1, block, *after.shape[1:]).sum(1)
    assert set(kept.ravel()) == {0, block}
    assert (after == 0).mean() == 0.75
    if not calibrate:
        strength = np.square(before).reshape(-1, block, *after.shape[1:]).sum(1)
        assert strength[kept > 0].min() > strength[kept == 0].max()


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("calibrate", [False, True])
@pytest.mark.parametrize(("kept", "among"), [(2, 4), (1, 4), (3, 8)])
def test_n_of_each_m_input_channels_stay(layer, calibrate, kept, among):
    before, after = (
        w.reshape(8, -1, among, w.shape[2]) for w in pruned_rows(layer, calibrate, pattern=f"{kept}:{among}")
    )
    assert ((after != 0).sum(2) == kept).all()
    if not calibrate:
        np.testing.assert_array_equal(np.sort(np.abs(after), 2)[:, :, -kept:], np.sort(np.abs(before), 2)[:, :, -kept:])


def test_ragged_groups():
    model = wb.load(parse("g (float[1,6] x) => (y) { y = Gemm<transB=1>(x, w) }", w=noise(5, 6)))
    assert (weights_of(wb.prune(model, pattern="2:4", layers="all").model)["w"] != 0).sum(1).tolist() == [4] * 5
    kept = weights_of(wb.prune(model, 0.5, pattern="4x1", layers="all").model)["w"] != 0
    assert (kept[:4] == kept[0]).all()
    assert kept[[0, 4]].sum() == 6


def test_by_size_small_layers_keep_more(fashion):
    report = wb.prune(fashion, 0.9, scope="size").report
    by_size = sorted(report.layers, key=lambda layer: layer.weights)
    assert report.sparsity == pytest.approx(0.9, abs=1e-4)
    assert by_size[0].zeros / by_size[0].weights < 0.7 < 0.9 < by_size[-1].zeros / by_size[-1].weights
    assert wb.prune(fashion, 0.2, scope="size").report.sparsity == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize("block", [1, 2, 4])
def test_the_compiler_finds_the_blocks_with_or_without_the_weights(block, tmp_path):
    pattern = {1: "unstructured", 2: "2x1", 4: "4x1"}[block]
    model, feeds = wb.prune(wb.load(small_network()), 0.9, pattern=pattern).model, {"x": noise(1, 3, 12, 12)}
    bare = model.to_onnx()
    for node in bare.graph.node:
        del node.metadata_props[:]
    late = wb.compile_without_constants(model)
    planned = late.bundle.constant_bytes
    late.collect_constants(model)
    late.save(tmp_path / "f.wbf")
    assert late.bundle.constant_bytes <= planned
    for fn in (wb.compile(wb.load(bare)), late, wb.runtime.load(tmp_path / "f.wbf")):
        assert (fn.report.layers["expand"].sparse, fn.report.layers["expand"].block) == (True, block)
        assert_same(fn.run(feeds), reference(model, feeds))

    scattered = wb.prune(wb.load(small_network()), 0.9).model  # slower in blocks, but right
    late.collect_constants(scattered)
    assert_same(late.run(feeds), reference(scattered, feeds))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sparsity": 0.5, "pattern": "3x1"}, "Unknown pattern"),
        ({"pattern": "4:4"}, "Unknown pattern"),
        ({"sparsity": 0.9, "pattern": "2:4"}, "has 50% zeros"),
        ({}, "sparsity is a share"),
        ({"sparsity": 0.5, "scope": "speed"}, "needs calibration"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.prune(wb.load(small_network()), **options)


@pytest.mark.slow
@pytest.mark.parametrize("side_file", [False, True])
def test_compressed_weights_are_smaller_and_standard(fashion, side_file, tmp_path):
    model, feeds = wb.prune(wb.optimize(fashion).model, 0.9).model, {"image": noise(1, 3, 64, 64)}
    wb.save(model, path := tmp_path / "m.onnx", sparse_weights=True, side_file=side_file)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 0.35 * model.to_onnx().ByteSize()
    onnx.checker.check_model(path, full_check=True)
    assert_same(reference(path, feeds), reference(model, feeds), 0)
    again = wb.load(path)
    assert_same({name: again.constants[name].numpy() for name in weights_of(model)}, weights_of(model), 0)
    assert wb.compile_without_constants(again).report.layers == wb.compile_without_constants(model).report.layers
    with pytest.raises(wb.WorkbenchError, match="no sparse tensors"):
        wb.save(model, tmp_path / "m.onnxtxt", sparse_weights=True)


def test_compressed_weights_are_saved_over_a_side_file(tmp_path):
    text = "g (float[1,32] x) => (float[1,32] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    for seed in (0, 1):
        proto, feeds = parse(text, v=noise(32, 32, seed=seed), w=noise(32, 32, zeros=0.9)), {"x": noise(1, 32)}
        wb.save(wb.load(proto), path := tmp_path / "m.onnx", sparse_weights=True, side_file=True)
        assert_same(reference(path, feeds), reference(proto, feeds), 0)


@pytest.mark.parametrize("pattern", ["1x4", "int8"])
def test_runs_of_four_inputs_go_together(pattern):
    w = noise(6, 10, 3, 3)
    model = wb.load(parse("g (float[1,10,5,5] x) => (float[1,6,3,3] y) { y = Conv(x, w) }", w=w))
    result = wb.prune(model, 0.5, pattern=pattern, layers="all", rescale_rows=False)
    sizes = np.stack([np.square(w[:, at : at + 4]).mean(1) for at in (0, 4, 8)], 1)
    kept = (sizes > np.median(sizes)).repeat(4, 1)[:, :10]
    np.testing.assert_array_equal(weights_of(result.model)["w"], w * kept)
    assert result.report.pattern == "1x4"
