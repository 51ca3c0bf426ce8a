"""How the benchmarks save their results and write their pages. No test here measures anything."""

import hashlib
import json
import os
from dataclasses import replace

import pytest

from benchmarks import __main__ as command
from benchmarks import _results, cuda
from benchmarks._results import FOLDER, PAGES, REGION, Results, load, rewritten
from benchmarks._table import against, from_runs, ms
from tests.helpers import DATA
from workbench._timing import Speedup, speedup
from workbench.measure import Record

MACHINE = {"cpu": "Acme 1", "cores": 2, "system": "Linux x86_64", "versions": {"python": "3.11", "numpy": "2"}}
FASTER = Speedup(1.9, 2, 2.1)


def region(name, body="old"):
    return f"<!-- results: {name} -->\n\n{body}\n\n<!-- end of results -->\n"


def results_for(name, least=1, machine=MACHINE):
    results = Results(name, "2030-01-02", machine)
    results.add("Latency", {"Case": name} | against(FASTER, least))
    return results


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command with stubs for its parts, on a model, a page and a folder of its own."""
    (page := tmp_path / "page.md").write_text(region("sparse") + region("exports"))
    (model := tmp_path / "model.onnx").write_bytes(b"the usual model")
    monkeypatch.setattr(command, "MOBILENET_SHA256", hashlib.sha256(model.read_bytes()).hexdigest())
    monkeypatch.setattr(command, "FOLDER", tmp_path / "results")
    monkeypatch.setattr(command, "PAGES", [page])
    monkeypatch.setenv("TRITON_INTERPRET", os.environ.get("TRITON_INTERPRET", "1"))

    def run(*words, **parts):
        for name, part in parts.items():
            monkeypatch.setattr(getattr(command, name), "main", lambda *_, part=part: iter(part))
        status = command.main(["--model", str(model), *words, *(["--only", *parts] if parts else [])])
        return status, [each.name for each in load(tmp_path / "results")], page.read_text()

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_shows_the_saved_results(page):
    text = page.read_text(encoding="utf-8")
    assert rewritten(text, load(FOLDER)) == text, "Run `python -m benchmarks --write`."
    assert text.count("<!-- results") == text.count("<!-- end of results") == len(REGION.findall(text))


def test_every_part_with_tables_has_one_region():
    names = [each["name"] for each in REGION.finditer(PAGES[0].read_text(encoding="utf-8"))]
    parts = {*command.ON_MOBILENET, *command.OTHERS}
    assert parts == set(command.parts(command.build_parser().parse_args([]), []))
    assert sorted(names) == sorted(parts - {"conformance", "figures", "notebooks"} | {"machine", "gpu"})


def test_a_part_is_saved_and_written_and_other_regions_stay(bench, tmp_path):
    status, saved, page = bench(sparse=[results_for("sparse")])
    table = "Latency:\n\n| Case | Speed-up | Target |\n|---|---|---|\n| sparse | 2.00x (1.90-2.10) | 1x |"
    assert (status, saved, page) == (0, ["sparse"], region("sparse", table) + region("exports"))
    assert load(tmp_path / "results") == [results_for("sparse")]
    (tmp_path / "page.md").write_text(region("sparse"))
    assert bench("--write") == (0, ["sparse"], region("sparse", table))


def test_a_missed_target_and_a_failed_check_show_and_fail_the_run(bench):
    status, _, page = bench(sparse=[results_for("sparse", least=3)])
    assert (status, "| 3x, **missed** |" in page) == (1, True)
    (results := results_for("sparse")).check(False, "the outputs agree")
    status, _, page = bench(sparse=[results])
    assert (status, "**This check failed:** the outputs agree." in page) == (1, True)


def test_an_error_fails_the_run_but_the_next_part_runs(bench):
    assert bench(sparse=(1 / 0 for _ in "x"), exports=[results_for("exports")])[:2] == (1, ["exports"])


@pytest.mark.parametrize(
    ("name", "words", "is_saved"),
    [
        ("exports", ["--match=GPT"], False),
        ("accelerating-minilm", ["--match=MiniLM"], True),
        ("accelerating-minilm", ["--minutes=1"], False),
        ("sparse", ["--model", __file__], False),
        ("sparse", ["--match=GPT", "--minutes=1"], True),
        ("speed", ["--isa=avx2"], False),
        ("cuda", ["--random-weights"], False),
    ],
)
def test_a_part_that_an_option_changed_is_not_saved(bench, name, words, is_saved):
    assert bench(*words, **{name.partition("-")[0]: [results_for(name)]})[:2] == (0, [name] * is_saved)


def test_the_machine_is_stated_once_and_a_part_from_another_says_so():
    other = MACHINE | {"cpu": "Acme 2", "versions": MACHINE["versions"] | {"numpy": "3"}}
    saved = [results_for("a-x", machine=other), results_for("a-y"), results_for("b")]
    text = rewritten(region("machine") + region("a") + region("b"), saved)
    top, first, second = (each["body"] for each in REGION.finditer(text))
    assert "on 2030-01-02 on Acme 1, 2 cores, Linux x86_64.\nThe versions were numpy 2, python 3.11." in top
    assert first.startswith("\n`a-x` was measured on Acme 2, 2 cores, Linux x86_64, with numpy 3, on 2030-01-02.\n")
    assert (first.count("| Case |"), first.count("| a-"), "Acme" in second) == (1, 2, False)


def test_a_section_that_is_all_from_another_machine_says_so_once():
    moved = [results_for(name, machine=MACHINE | {"cpu": "Acme 2"}) for name in ("a-x", "a-y")]
    text = rewritten(region("a"), [*moved, *map(results_for, "bcd")])
    assert "`a` was measured on Acme 2, 2 cores, Linux x86_64, on 2030-01-02.\n" in text
    assert text.count("was measured") == 1


def test_headlines_are_gathered_with_their_machine():
    saved = [results_for("accelerating-x"), results_for("speed")]
    assert rewritten(region("headlines"), saved) == region("headlines")
    saved[0].headline("Last", "Them", [FASTER], "80%")
    saved[1].headline("First", "Them", [FASTER, Speedup(0.9, 1.1, 1.2)], "90%")
    assert rewritten(region("headlines"), saved).splitlines()[2:-2] == [
        "| Model | Compared with | Speed-up at one thread | At two | Accuracy |",
        "|---|---|---|---|---|",
        "| First | Them | 2.00x (1.90-2.10) | 1.10x (0.90-1.20), open | 90% |",
        "| Last | Them | 2.00x (1.90-2.10) | - | 80% |",
        "",
        "Measured on Acme 1, 2 cores, Linux x86_64.",
    ]


def test_a_result_of_another_version_is_refused(tmp_path):
    results_for("a").save(tmp_path)
    data = json.loads((tmp_path / "a.json").read_bytes())
    (tmp_path / "a.json").write_text(json.dumps(data | {"version": _results.VERSION + 1}))
    with pytest.raises(SystemExit, match="not a benchmark's result of version"):
        load(tmp_path)


def test_a_speed_up_is_the_ratio_of_the_times_beside_it():
    ours, theirs = from_runs({"ours": [0.010, 0.021, 0.011], "theirs": [0.031, 0.059, 0.030]}).values()
    assert speedup(ours, theirs).value == pytest.approx(float(ms(theirs)) / float(ms(ours)), abs=0.005)


def test_a_gpus_wrong_outputs_fail_its_results():
    record = Record.load(DATA / "records" / "gpu-v1.json")
    wrong = [row | {"agrees": row["engine"] != "int8"} for row in record.tables["calls"]]
    assert len(cuda.results_of(replace(record, tables={"calls": wrong})).failures) == 2
