import json
import re
import shutil
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image

import workbench as wb
from tests.helpers import DATA, HOSTILE, ROOT, contents, noise, parse, small_network
from workbench._timing import QUARTILES
from workbench.cli import main
from workbench.publish._figures import FIGURES
from workbench.publish._post import _records

pytestmark = pytest.mark.slow

SAVED = ROOT / "notebooks" / "measurements"
KINDS = {
    "tradeoff": "rivals accuracy-against-latency int8-and-int4",
    "frontier": "within-a-budget",
    "zeros": "sparsity-patterns",
    "benchmark": "latency",
    "sweep": "speed-against-sparsity",
    "layouts": "transposes",
    "plan": "memory-plan",
    "sticks": "stick-layout",
    "pipelines": "memory-over-time peak-memory compile-time",
}


def sample(figure):
    kind = next((kind for kind, names in KINDS.items() if figure in names.split()), figure)
    return next(DATA.rglob(f"{kind}-v1.json"))


def figures(*arguments):
    return main(["figures", *map(str, arguments)])


def move_to(cpu, paths):
    for path in paths:
        (record := wb.measure.Record.load(path)).machine["cpu"] = cpu
        record.save(path)


@pytest.fixture
def own(tmp_path):
    onnx.save(small_network(), tmp_path / "mine.onnx")
    return tmp_path / "mine.onnx"


def test_all_are_drawn_again_from_saved_data(tmp_path):
    (folder := tmp_path / "my fïgures").mkdir()
    for name in FIGURES:
        shutil.copy(sample(name), folder / f"{name}.json")
    with mock.patch("workbench._timing._repeat", None), mock.patch("subprocess.Popen", None):
        assert figures("-o", folder, "--redraw") == 0
    before = contents(folder)
    assert set(before) == {f"{name}.{kind}" for name in FIGURES for kind in ("json", "png", "svg")}
    for name in FIGURES:
        assert before[f"{name}.json"] == sample(name).read_bytes()
        assert ElementTree.fromstring(before[f"{name}.svg"]).tag.endswith("svg")
        assert Image.open(folder / f"{name}.png").width == 1536
    assert figures("-o", folder, "--redraw", "--only", "roofline") == 0
    assert contents(folder) == before


def test_a_model_of_ones_own_with_its_pictures(own, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(40):
        (label := tmp_path / "pictures" / f"{index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 12, 3), dtype=np.uint8)).save(label / f"{index}.png")
    pictures = ["--pictures", tmp_path / "pictures", "--mean", 0.5, "--std", 0.5]

    def briefly(call):
        return lambda *given, **options: call(*given, **options | dict.fromkeys(options.keys() & {"repeats"}, 1))

    with (
        mock.patch("workbench.measure._benchmark.check_positive", return_value=0.01),
        mock.patch("workbench.measure._frontier.check_positive", return_value=0.01),
        mock.patch("workbench.publish._studies.accelerate", lambda *x, **y: wb.accelerate(*x, **y | {"minutes": 0.1})),
        mock.patch("workbench.measure._frontier._SIZES", 0),  # each takes two processes, to quantise
        mock.patch.multiple(
            wb.measure,
            **{name: briefly(getattr(wb.measure, name)) for name in ("compare_pipelines", "compare_compiling")},
        ),
    ):
        assert figures(own, "-o", tmp_path / "out", *pictures) == 0
    records = {
        name: wb.measure.Record.load(tmp_path / "out" / f"{name}.json") for name in FIGURES.keys() - {"decoding"}
    }
    assert all(record.settings["model"] == "mine.onnx" and record.machine["cpu"] for record in records.values())
    assert records["accuracy-against-latency"].settings["pictures"] == 20
    assert records["roofline"].settings["near_gb_per_s"] > 0 < records["roofline"].settings["far_gb_per_s"]


def test_one_that_does_not_suit_leaves_the_others(own, tmp_path, capsys):
    assert figures(own, "-o", tmp_path / "out", "--only", "int8-and-int4,memory-plan") == 1
    assert "int8-and-int4: left out. It needs labelled pictures" in capsys.readouterr().out
    assert set(contents(tmp_path / "out")) == {"memory-plan.json", "memory-plan.png", "memory-plan.svg"}


def test_the_bundled_subjects(tmp_path):
    names = ["sparsity-patterns", "transposes", "memory-plan", "stick-layout"]
    assert figures("-o", tmp_path, "--only", ",".join(names)) == 0
    new, old = (wb.measure.Record.load(folder / "transposes.json") for folder in (tmp_path, SAVED))
    assert new.tables == old.tables  # it does not depend on the machine


def test_a_saved_mask_is_the_models(tmp_path):
    text = "g (float[1,3] x) => (float[1,2] y) { a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }"
    proto = parse(text, u=noise(3, 4), v=noise(4, 5), w=noise(5, 2))
    proto.graph.node[1].name = HOSTILE
    onnx.save(proto, tmp_path / "m.onnx")
    assert figures(tmp_path / "m.onnx", "-o", tmp_path, "--only", "sparsity-patterns") == 0
    (row,) = wb.measure.Record.load(tmp_path / "sparsity-patterns.json").tables["masks"]
    assert (row["name"], row["rows"], row["columns"], row["zeros"]) == (HOSTILE, 5, 4, 0.9)
    assert (len(row["corner"].split()), row["corner"].count("1")) == (5, 2)
    assert not [each for each in ElementTree.parse(tmp_path / "sparsity-patterns.svg").iter() if "script" in each.tag]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--redraw"], "has no data of figures"),
        (["--redraw", "--full"], "measures nothing"),
        (["--only", "rooflin"], "Did you mean 'roofline'"),
        (["missing.onnx"], "does not exist"),
        (["--pictures", "x"], "a model of your own"),
    ],
)
def test_bad_arguments(arguments, cause, tmp_path, capsys):
    assert figures("-o", tmp_path / "out", *arguments) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_damaged_data(tmp_path, capsys):
    data = json.loads(sample("memory-plan").read_text())
    del data["settings"]["steps"]
    (tmp_path / "memory-plan.json").write_text(json.dumps(data))
    shutil.copy(SAVED / "transposes.json", tmp_path / "roofline.json")
    assert figures("-o", tmp_path, "--redraw") == 1
    out = capsys.readouterr().out
    assert re.search("roofline: left out.*draws a record from.*\nmemory-plan: left out.*damaged.*steps", out)


def test_the_post_has_the_saved_numbers_and_needs_nothing_else(tmp_path):
    shutil.copytree(SAVED, folder := tmp_path / "figures")
    record = wb.measure.Record.load(path := folder / "rivals.json")
    for row in record.tables["engines"]:
        row |= dict.fromkeys(QUARTILES, 77.7)
    next(row for row in record.tables["models"] if row["series"] == "int8").update(dict.fromkeys(QUARTILES, 1))
    record.save(path)
    move_to(HOSTILE, folder.iterdir())
    assert main(["post", "-o", str(tmp_path / "post"), "--figures", str(folder), "--url", "https://example.org/w"]) == 0

    text, page = ((tmp_path / "post" / name).read_text(encoding="utf-8") for name in ("post.md", "post.html"))
    for each in (text, page):
        assert "77.7x as fast as the fastest rival" in each
        assert "at 77.7x the speed of the fastest rival" in each  # the figure's title
        assert "https://example.org/w" in each
        assert "Where we lose" in each
        assert "wb.plots" not in each
        assert "<script" not in each
    pictures = re.findall(r"!\[.*?\]\((.+?)\)", text)
    assert set(contents(tmp_path / "post")) == {"post.md", "post.html", *pictures}
    assert [source[:14] for source in re.findall(r'src="(.+?)"', page)] == ["data:image/png"] * len(pictures)
    assert "<link" not in page
    assert "![CSR stores" in text
    assert 'alt="CSR stores' in page


def test_a_default_runs_post_takes_the_hub_models_figures_from_ours(tmp_path):
    shutil.copytree(SAVED, folder := tmp_path / "figures")
    move_to("Mine", folder.iterdir())
    assert {record.machine["cpu"] for record in _records(folder).values()} == {"Mine"}
    (folder / "decoding.json").unlink()
    shutil.copy(folder / "int8-and-int4.json", folder / "rivals.json")
    cpus = {name: record.machine["cpu"] for name, record in _records(folder).items()}
    assert [name for name, cpu in cpus.items() if cpu != "Mine"] == ["rivals", "decoding"]


def test_the_posts_link_is_only_an_address(tmp_path, capsys):
    assert main(["post", "-o", str(tmp_path), "--url", "https://x)<script>"]) == 1
    assert "--url is an http" in capsys.readouterr().err


def test_the_post_says_what_is_missing(tmp_path, capsys):
    shutil.copy(SAVED / "compiling.json", tmp_path)
    assert main(["post", "-o", str(tmp_path / "post"), "--figures", str(tmp_path)]) == 1
    assert "accuracy-against-latency" in capsys.readouterr().err
    assert not (tmp_path / "post").exists()


def test_the_post_refuses_a_folder_of_two_models(own, tmp_path, capsys):
    shutil.copytree(SAVED, folder := tmp_path / "figures")
    assert figures(own, "-o", folder, "--only", "int8-and-int4,transposes") == 1
    assert "int8-and-int4.* in the folder are from an earlier run" in capsys.readouterr().out
    assert main(["post", "-o", str(tmp_path / "post"), "--figures", str(folder)]) == 1
    assert re.search("transposes.json' is of 'mine.onnx'.* about 'fashion-mobilenetv2'", capsys.readouterr().err)
    assert not (tmp_path / "post").exists()


def test_the_post_refuses_timings_of_two_processors(tmp_path, capsys):
    shutil.copytree(SAVED, folder := tmp_path / "figures")
    move_to("another", [folder / "compiling.json"])
    assert main(["post", "-o", str(tmp_path / "post"), "--figures", str(folder)]) == 1
    assert "compiling.json' was measured on another" in capsys.readouterr().err
