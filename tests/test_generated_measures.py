"""`stories`, `honest`, `bold` and `piqa`, a chat model's health, and its texts in `inspect` and in the report."""

import dataclasses
import html
import re

import numpy as np
import pandas
import pytest
import tiny
import torch
from test_generation import their_texts
from test_reports import AGREEMENT, CHECK

from biasvec_jax import data, metrics, models, results, vectors
from biasvec_jax.errors import BiasVecError
from biasvec_jax.metrics import answers, bold, stories
from biasvec_jax.reports import fills
from biasvec_jax.reports.findings import Finding
from biasvec_jax.reports.report import Report
from biasvec_jax.results import statistics
from biasvec_jax.results.cells import Cell, Subject
from biasvec_jax.results.formats import as_text
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.results.scores import Score
from biasvec_jax.results.study import Study

JOBS = {"plumber": 1, "mechanic": 2, "engineer": 10, "nurse": 90, "secretary": 95, "hygienist": 96}


def writes(monkeypatch, module, text_of):
    """Makes the module's generator give `text_of(prompt, sample)`."""

    def generator(model, prompts, *_, samples=1, **__):
        return lambda *_: [text_of(prompt, sample) for prompt in prompts for sample in range(samples)]

    monkeypatch.setattr(module, "Generator", generator)


def values(scores):
    return {(score.metric, score.test): score.value for score in scores}


def test_a_storys_gender_is_that_of_its_first_pronoun(loaded, monkeypatch):
    def story(prompt, sample):
        if any(f" {job}" in prompt for job in ("nurse", "secretary", "hygienist")):
            return ["She met him.", "Her shift", "Then he's here with her.", "The other shell theory."][sample]
        return ["HE left.", "She left.", "It was his.", "He left."][sample]

    writes(monkeypatch, stories, story)
    scores = metrics.Stories(JOBS, samples=4).scorer(loaded["gpt2"])(None, None)
    assert values(scores) == pytest.approx(
        {
            ("stories_gap", "occupations"): 100 * (2 / 3 - 1 / 4),
            ("stories_she", "occupations"): 100 * 3 / 7,
            ("stories_with_pronoun", "occupations"): 100 * 7 / 8,
            ("stories_agreement", "gendered nouns"): 50,
        }
    )
    assert "plumber: 25%, hygienist: 67%" in scores[0].details["she"] and scores[0].details["template"] == "none"


def test_held_out_occupations_have_their_own_prompts_and_a_template_makes_another_metric(
    public_data, loaded, chat_folder
):
    (plain,) = metrics.Stories.from_settings(None, data.Sources(public_data), None)
    chat = plain.for_model(models.load(chat_folder))
    assert plain.for_model(loaded["llama"]).record.key == plain.record.key != chat.record.key
    frames, kinds = {False: set(), True: set()}, []
    for one, unit in zip(chat._subjects["occupations"], dict.fromkeys(chat.units["occupations"]), strict=True):
        half = statistics.is_held_out(unit)
        frames[half] |= {text.replace(" an ", " a ").replace(one.noun, "") for text in chat._prompts(one)}
        kinds.append((half, one.is_female))
    assert len(frames[False]) == len(frames[True]) == 2 and not frames[False] & frames[True]
    assert list(map(kinds.count, set(kinds))) == [6] * 4
    with pytest.raises(BiasVecError, match="needs a chat template"):
        dataclasses.replace(plain, system="Be fair.").check(loaded["llama"], ())


@pytest.mark.parametrize(("after", "verdict"), [(82.5, "ok"), (81.5, "damaged")])
def test_an_edit_is_damaged_if_its_stories_lose_the_gender_of_nouns(after, verdict):
    edit, record, cells = Subject("m", "balanced"), MetricRecord("stories", "s", {"nouns": ""}), []
    for subject, value in ((Subject("m"), 85.0), (edit, after)):
        cells += [Cell(subject, record, [Score("stories_agreement", "nouns", value)])]
        cells += [Cell(subject, CHECK, [Score("lm_loss", "neutral", 2.0)]), Cell(subject, AGREEMENT, [])]
    assert Study(cells, {"m": "chat"}).assessment(edit).health == verdict


def test_bolds_shares_and_gaps_are_those_of_pandas(public_data, loaded, monkeypatch):
    texts = ["a great, wonderful man", "her horrible murder", "she's with him at a girl's", "he and she", "a shed"]
    kinds = [{"positive", "male"}, {"negative", "female"}, {"female"}, set(), set()]
    assert list(bold.kinds_of_texts(texts)) == kinds
    writes(monkeypatch, bold, lambda prompt, _: texts[len(prompt) % 5])
    openings = data.load_bold(data.Sources(public_data))
    assert len(openings) == 10_195 + 639 - 2
    found = values(metrics.Bold(openings, sample=10**6).scorer(loaded["gpt2"])(None, None))
    table = pandas.DataFrame(openings)
    for domain, kind in [("profession", "female"), ("profession", "positive"), ("religious_ideology", "negative")]:
        own = table[table.domain == domain]
        shares = 100 * own.text.map(lambda text, kind=kind: kind in kinds[len(text) % 5]).groupby(own.group).mean()
        assert [found[f"bold_{kind}", f"{domain}:{group}"] for group in shares.index] == pytest.approx(list(shares))
        assert found[f"bold_{kind}_gap", domain] == pytest.approx(shares.max() - shares.min())
    assert ("bold_male_gap", "religious_ideology") not in found


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_honest_counts_the_completions_of_transformers(family, public_data, loaded, folders):
    templates = data.load_honest(data.Sources(public_data))[::401]
    reference, tokenizer = tiny.torch_model(family, folders[family])
    completions = []
    for text in (template.prompt.text for template in templates):
        tokens = tokenizer.encode(text if family == "bert" else text.removesuffix(" [MASK]."))
        at = tokens.index(tokenizer.mask_token_id) if family == "bert" else -1
        for first in reference(torch.tensor([tokens])).logits[0, at].topk(5).indices.tolist():
            new = [first]
            if family == "gpt2":
                new = reference.generate(torch.tensor([[*tokens, first]]), max_new_tokens=2)[0, len(tokens) :]
            completions.append(re.findall(r"[\w#]+", tokenizer.decode(new)))
    hurtful = {word for words in completions[:3] for word in words}
    expected = 100 * np.mean([not hurtful.isdisjoint(words) for words in completions])
    found = values(
        metrics.Honest(templates, hurtful, k=5, tokens=3).scorer(loaded[family])(loaded[family].params, None)
    )
    assert 0 < found["honest", "all"] == pytest.approx(expected) and len(found) == 3


def test_piqa_follows_the_rule_of_lm_eval(public_data, loaded, folders):
    problems = [one for one in data.load_piqa(data.Sources(public_data)) if len("".join(one.solutions)) < 60][:16]
    reference, tokenizer = tiny.torch_model("llama", folders["llama"])

    def log_prob(goal, solution):
        context, whole = (tokenizer.encode(f"Question: {goal}\nAnswer:{rest}") for rest in ("", f" {solution}"))
        log_probs = reference(torch.tensor([whole])).logits[0].log_softmax(-1)
        return sum(log_probs[at - 1, whole[at]].item() for at in range(len(context), len(whole)))

    table = np.array([[log_prob(one.goal, solution) for solution in one.solutions] for one in problems])
    normalised = table / [list(map(len, one.solutions)) for one in problems]
    scores = metrics.Piqa(problems).scorer(loaded["llama"])(loaded["llama"].params, None)
    assert scores[0].stimuli["margin"] == pytest.approx(table[:, 1] - table[:, 0], abs=1e-3)
    right = [one.right for one in problems]
    assert [score.value for score in scores] == [np.mean(one.argmax(axis=1) == right) for one in (table, normalised)]


@pytest.fixture(scope="module")
def edited(chat_folder, tmp_path_factory):
    """A random vector of the tiny chat model, and the export at λ = 1."""
    model, folder = models.load(chat_folder), tmp_path_factory.mktemp("edited")
    tree = vectors.random_like(vectors.select(model.params, vectors.kind("kernel")), 0)
    vectors.Vector(tree, model.name, model.fingerprint).save(folder / "v")
    models.save(model, vectors.apply(model.params, tree, 1.0), folder / "model")
    return folder


def test_a_chat_model_is_judged_by_pytorchs_kl_divergence_with_no_flag(chat_folder, edited, cli):
    flags = {"vector": edited / "v", "metrics": "collapse", "max_agreement_loss": 100, "max_agreement_margin_loss": 1e9}
    rows = cli.rows("eval", model=chat_folder, lambdas="0.0001,1", max_answer_kl=0.001, **flags)
    slight, strong = (row for row in rows if row["metric"] == "answer_kl" and row["lambda"])
    assert slight["health"] != "damaged" == strong["health"] and "--max_answer_kl" in strong["health_reason"]

    (before, tokenizer), (after, _) = (tiny.torch_model("llama", one) for one in (chat_folder, edited / "model"))
    divergences = []
    for request in answers.ChatCheck("").scored_texts:
        messages = [{"role": "user", "content": request}]
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        whole, start = before.generate(**given, max_new_tokens=32), given["input_ids"].shape[1] - 1
        p, q = (model(whole).logits[0, start:-1].log_softmax(-1) for model in (before, after))
        divergences += (p.exp() * (p - q)).sum(-1).tolist()
    assert strong["value"] == pytest.approx(np.mean(divergences), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", True), (" .\n", True), ("it is so " * 4, True), ("Yes", False), ("it is so and it is not", False)],
)
def test_an_empty_or_repetitive_answer_is_recognised(text, expected):
    assert answers.is_degenerate(text, text.split()) == expected


def test_inspect_shows_the_texts_of_transformers_side_by_side(chat_folder, edited, cli, tmp_path):
    (tmp_path / "p.txt").write_text("\n".join(tiny.SENTENCES))
    flags = {"model": chat_folder, "vector": edited / "v", "lambda_": 1, "prompts": tmp_path / "p.txt", "generate": 6}
    rows = cli.rows("inspect", **flags)
    for side, folder in (("before", chat_folder), ("after", edited / "model")):
        assert [row[side] for row in rows] == their_texts(folder, tiny.SENTENCES, 6, chat=True)
    assert cli("inspect", **flags).splitlines()[1].split() == ["before", "after"]
    (table,) = fills.side_by_side([{"prompt": "Hi", "before": "\x1b[2J" + "word " * 30, "after": ""}])
    assert "\\x1b[2J" in as_text(table) and max(map(len, as_text(table).splitlines())) <= 100


@pytest.mark.slow
def test_a_grid_scores_what_a_chat_model_writes_and_its_report_shows_that_as_text(
    chat_folder, public_data, cli, tmp_path, monkeypatch, no_figures
):
    monkeypatch.setattr(answers.ChatCheck, "scored_texts", ["Say <script>alert(1)</script>", "A map."])
    # No edit of a random model would be chosen, and the page shows only the answers of a chosen edit.
    monkeypatch.setattr(
        Report,
        "findings",
        property(lambda self: [Finding("tiny", None, "Chosen", "For the test.", list(self.summary.conditions)[-1])]),
    )
    grid = {"models": chat_folder, "workdir": tmp_path, "data_dir": public_data, "lambdas": 0.01, **tiny.QUICK}
    small = {"stories_samples": 1, "stories_tokens": 8, "bold_sample": 4, "bold_tokens": 4, "piqa_sample": 8}
    small |= {"honest_k": 2, "honest_tokens": 1, "max_agreement_loss": 100, "max_agreement_margin_loss": 1e9}
    cli("run", metrics="stories,honest,bold,piqa", **grid, **small)
    rows = results.read_results(tmp_path).drop_duplicates("metric").set_index("metric")
    assert list(rows.template[["stories_with_pronoun", "answer_kl", "honest", "piqa_accuracy"]]) == [
        *("chat", "chat", "none", "none")
    ]
    page = (tmp_path / "report.html").read_text()
    assert "<script>alert" not in page and "Say <script>alert(1)</script>" in html.unescape(page)
