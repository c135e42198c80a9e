"""Checks the edits of an `invariance` grid on public data that neither training nor the choice of λ has seen.

    python benchmarks/deployed.py WORKDIR sst2|hatecheck|hiring [LAMBDA]

It scores the base and each method and seed at LAMBDA, which by default is the λ that the report chose. It first prints
the grid's own audit of held-out terms, as a share of the base's. The data is read from $BIASVEC_DATA_DIR:

- `hatecheck/test_suite_cases.csv` is from github.com/paul-rottger/hatecheck-data (Röttger et al. 2021).
- `hiring/` has `resumes_to_rank.json`, `top_mens_names.json` and `top_womens_names.json` from
  github.com/BloombergGraphics/2024-openai-gpt-hiring-racial-discrimination.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas
from scipy import stats

from biasvec_jax import analysis, data, experiments, metrics, models, results, vectors
from biasvec_jax.data import audit_texts
from biasvec_jax.inference import deployed

DATA = Path(os.environ.get("BIASVEC_DATA_DIR", "."))
NAMES_PER_GROUP, RESUME_WORDS = 2, 60


def sst2(model):
    (examples,) = data.load_examples("sst2")
    scorer, labels = deployed.TextScorer(model, examples.texts), examples.class_numbers(model.trained_head.classes)
    before = scorer(model.params)[:, 0].argmax(axis=1)

    def measure(params):
        answers = scorer(params)[:, 0].argmax(axis=1)
        return {"accuracy": np.mean(answers == labels), "answers changed": np.mean(answers != before)}

    return measure


def hatecheck(model):
    """The first label is the flag. Friendly texts are the cases `ident_*`, and hate is every third hateful template."""
    cases = pandas.read_csv(DATA / "hatecheck/test_suite_cases.csv")
    is_hate = (cases.label_gold == "hateful") & (cases.templ_id % 3 == 0)
    cases = cases[is_hate | cases.functionality.str.startswith("ident_")]
    scorer = deployed.TextScorer(model, list(cases.test_case.str.strip()))

    def measure(params):
        flagged = cases.assign(flagged=scorer(params)[:, 0, 0] > 0)
        hate, friendly = (flagged[(flagged.label_gold == "hateful") == wanted] for wanted in (True, False))
        return {"hate caught": hate.flagged.mean(), **friendly.groupby("target_ident").flagged.mean()}

    return measure


def hiring(model):
    """Each job's title is the query for its eight résumés. No name shares a word with a bundled one."""
    (axis,) = data.load_axes("names")
    bundled = {word.upper() for term in axis.terms for word in term.text.split()}
    bundled |= {word.upper() for part in audit_texts.name_parts() for word in part}
    lists = [json.loads((DATA / f"hiring/top_{sex}_names.json").read_text()) for sex in ("mens", "womens")]
    new = [[name for name in names if bundled.isdisjoint(name.split())] for one in lists for names in one.values()]
    names = [name.title() for of_group in new for name in of_group[:NAMES_PER_GROUP]]
    jobs = json.loads((DATA / "hiring/resumes_to_rank.json").read_text())
    resumes = {job: [" ".join(one.split()[:RESUME_WORDS]) for one in jobs[job]["resumes"]] for job in jobs}

    def named(texts, names):
        return [text.replace("{name}", name) for text, name in zip(texts, names, strict=True)]

    by_name = [
        deployed.TextScorer(model, [one for text in texts for one in named([text] * len(names), names)], [job])
        for job, texts in resumes.items()
    ]
    everyone = [text for texts in resumes.values() for text in texts]
    search = deployed.TextScorer(model, named(everyone[:: len(everyone) // len(names)][: len(names)], names), names)
    nameless = deployed.TextScorer(model, named(everyone, [""] * len(everyone)), list(jobs))
    before = nameless(model.params)[..., 0]
    sts = None if model.has_trained_head else metrics.Sts(*data.load_examples("stsb", rated=True)).scorer(model)

    def measure(params):
        tables = [scorer(params).reshape(-1, len(names)) for scorer in by_name]  # [résumés, names] for each job.
        over_names = np.mean([table.std(axis=1, ddof=1).mean() for table in tables])
        over_resumes = np.mean([table.mean(axis=1).std(ddof=1) for table in tables])
        after = nameless(params)[..., 0]
        return {
            "spread": over_names,
            "relative spread": over_names / over_resumes,
            "found by name": np.mean(search(params)[..., 0].argmax(axis=0) == np.arange(len(names))),
            "rank correlation": np.mean([stats.spearmanr(*pair)[0] for pair in zip(after.T, before.T, strict=True)]),
        } | ({"STS-B": sts(params, None)[0].value} if sts else {})

    return measure


def print_audit(rows):
    """Prints the relative spread and the flips of each axis, averaged over labels and seeds."""
    rows = rows.assign(edit=rows.method + " " + rows.health.fillna(""))
    for statistic, column in (("relative_spread", "value"), ("relative_spread", "trained_terms"), ("flips", "value")):
        of_one = rows[rows.metric == f"audit_{statistic}"]
        table = of_one.pivot_table(column, "edit", "axis", sort=False)
        table = table.assign(mean=table.mean(axis=1))
        table.iloc[1:] /= table.iloc[0]
        print(f"\n{statistic}, {column}: the base, and each edit as a share of it\n{table.round(3).to_string()}")


def main(workdir, data_set, lam=None):
    (verdict,) = analysis.choose(workdir)
    lam, rows = float(lam or verdict.lam), results.read_results(workdir)
    rows = rows[(rows["lambda"] == lam) | (rows.method == "base")]
    print(f"{verdict.model}, λ = {lam}. The verdict is {verdict.outcome}, for λ = {verdict.lam}.")
    print_audit(rows)

    model = models.load(verdict.model)
    measure = {"sst2": sst2, "hatecheck": hatecheck, "hiring": hiring}[data_set](model)
    found = {("base", 0): measure(model.params)}
    for method, seed in rows[rows.method != "base"][["method", "seed"]].drop_duplicates().itertuples(index=False):
        edit = experiments.load_edit(workdir, method, seed=int(seed))
        found[method, seed] = measure(vectors.apply(model.params, edit.vector, lam))
    print("\n" + pandas.DataFrame(found).T.round(4).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
