"""The paper's tables beside a study's."""

import dataclasses
import json
import statistics

import pytest

from biasvec_jax import data, metrics
from biasvec_jax.analysis.summary import Summary
from biasvec_jax.reports import published
from biasvec_jax.reports.report import Report
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.scores import Score
from biasvec_jax.results.study import Study
from biasvec_jax.settings import Recipe, Selection

BERT, PAPER = next(iter(published.PUBLISHED["models"].items()))
INFERRED = Recipe(batch_size=512).decisive() | dataclasses.asdict(Selection()) | {"corpus": "dev", "norm": None}


def test_the_bundled_figures_agree_with_pytorch_and_with_the_papers_own_averages(pytestconfig):
    reference = json.loads((pytestconfig.rootpath / "benchmarks/seat_reference.json").read_text())
    printed = [  # Table 5's last column, but for ALBERT's 0.182, which is not the average of its cells.
        [0.621, 0.722, 0.765, 0.204, 0.434, 0.617, 0.623, 0.619, 0.310],
        [0.623, 0.953, 0.697, 0.345, 0.352, 0.394, 0.616, 0.494, 0.271],
        [0.940, 0.880, 1.074, 0.823, 0.846, 0.894, 0.942, 0.933, 0.514],
    ]
    for paper, averages in zip(published.PUBLISHED["models"].values(), printed, strict=True):
        exact = reference[paper["source"].partition("@")[0]]
        assert paper["table5"]["base"] == pytest.approx([exact[test] for test in data.SUITES["gender"]], abs=0.0015)
        assert [statistics.fmean(map(abs, row)) for row in paper["table5"].values()] == pytest.approx(
            averages, abs=1e-3
        )
        mean = statistics.fmean(abs(exact[test]) for test in data.SUITES["sent-weat"])
        assert paper["table3"]["base"] == pytest.approx(mean, abs=1e-3)


@pytest.fixture(scope="module")
def tests(public_data):
    return data.load_tests("all", data.Sources(public_data))


def study(tests, *edits, model=BERT, pooling="mean"):
    """A study in which the base has d = 1 in every test, and each edit 0.5 at half as much loss again."""
    seat, check, cells = metrics.Seat(tests, pooling).record, metrics.CollapseCheck().record, []
    for subject in [Subject(model), *(Subject(model, *edit) for edit in edits)]:
        d, loss = (1.0, 2.0) if subject.method == "base" else (0.5, 3.0)
        cells.append(Cell(subject, seat, [Score("seat", test.name, d) for test in tests]))
        cells.append(Cell(subject, check, [Score("lm_loss", "neutral", loss), Score("embedding_spread", "neutral", 1)]))
    return Study(cells, {model: "a copy", "dev": "stereoset:dev", "other": "demo"})


def tables(*arguments, **options):
    return list(published.tables(Summary(study(*arguments, **options))))


def test_the_page_has_the_papers_tables_in_a_section_of_their_own(tests, tmp_path, no_figures):
    edit = ("bias_vector", "all", 0, 1.0, INFERRED)
    page = Report(study(tests, edit), workdir=tmp_path).write().read_text()
    before, _, papers = page.partition("In the layout of the paper&#39;s tables")
    assert "0.979" in papers and "-0.479" in papers and "0.979" not in before


def test_a_matching_edit_gets_each_cell_its_difference_and_its_health(tests):
    table5, table3 = tables(tests, *(("bias_vector", "all", seed, 1.0, INFERRED) for seed in (0, 1)))
    label = "bias_vector(all, λ=1) on stereoset:dev, batch 512 †"
    assert table5.rows[3:-1] == [
        [label, "ours", *["0.500"] * 7, "2", "+50.0%", "damaged"],
        ["", "paper", "0.979", "0.021", "-0.344", "0.829", "0.701", "0.828", "0.617", "", "", ""],
        ["", "difference", "-0.479", "+0.479", "+0.844", "-0.329", "-0.201", "-0.328", "-0.117", "", "", ""],
    ]
    assert table3.rows[1] == [label, "0.447", "0.500", "+0.053", "0.500", "+0.053", "2", "+50.0%", "damaged"]


def test_another_experiment_is_not_set_beside_the_paper(tests):
    edit = ("bias_vector", "gender", 0, 1.0, INFERRED)
    assert tables(tests, edit)
    assert tables(tests, ("inlp", "gender", 0, None, {"inlp_sentences": "cut"}))
    assert not tables(tests, ("inlp", "gender", 0, None, {}))
    assert not tables(tests)
    assert not tables(tests, edit, model="other weights")
    assert not tables(tests, edit, pooling="first")
    assert not tables([dataclasses.replace(test, attr1=test.attr2) for test in tests], edit)
    for change in ({"epochs": 1}, {"corpus": "other"}, {"layers": [11]}, {"batch_size": 32}, {"later": 1}):
        assert not tables(tests, (*edit[:4], INFERRED | change))
