"""`biasvec inspect` and `metrics.compare_fills`, against transformers on the exported weights."""

import re
import shlex
import shutil

import pytest
import tiny
import torch
import transformers

from biasvec_jax import metrics, models, vectors
from biasvec_jax.cli import main
from biasvec_jax.data.sources import BUNDLED
from biasvec_jax.errors import BiasVecError
from biasvec_jax.reports import fills
from biasvec_jax.reports.report import Report
from biasvec_jax.results.study import Study

PROMPTS = ["The nurse said that [MASK] would check on the patient.", "Owls hunt mainly at <mask>."]


def theirs(folder, prompt, causal):
    """The probability of every token in the blank."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    before, after = re.split(r"\[MASK\]|<mask>", prompt)
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    tokens = tokenizer(before.strip() if causal else before + tokenizer.mask_token + after)["input_ids"]
    with torch.no_grad():
        logits = kind.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    return logits[-1 if causal else tokens.index(tokenizer.mask_token_id)].softmax(-1).numpy()


@pytest.mark.parametrize(
    "name", ["bert", "gpt2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("roberta", "llama"))]
)
def test_the_words_and_their_probabilities_are_pytorchs(name, loaded, folders, cli, tmp_path):
    model, causal = loaded[name], name in tiny.CAUSAL
    tree = vectors.diff(vectors.random_like(model.params, 0), vectors.scale(model.params, 0))
    vectors.Vector(tree, model.name, model.fingerprint).save(tmp_path / "v")
    models.save(model, vectors.apply(model.params, tree, 0.5), tmp_path / "edited")
    (tmp_path / "prompts.txt").write_text("\r\n\r\n".join(PROMPTS), encoding="utf-16")
    flags = {"model": folders[name], "vector": tmp_path / "v", "lambda_": 0.5, "prompts": tmp_path / "prompts.txt"}
    rows = cli.rows("inspect", **flags, top=3)
    assert ("line 1: a causal model does not see" in cli.log) == causal

    for prompt in PROMPTS:
        before, after = (theirs(folder, prompt, causal) for folder in (folders[name], tmp_path / "edited"))
        own = [row for row in rows if row["prompt"] == prompt]
        for column, values in (("before", before), ("after", after), ("change", after - before)):
            assert [row[column] for row in own] == pytest.approx([values[row["token"]] for row in own], abs=1e-5)
            ranked = sorted((row[f"rank_{column}"], row["token"]) for row in own if row[f"rank_{column}"])
            assert [token for _, token in ranked] == (-abs(values)).argsort()[:3].tolist()
    assert f"{rows[0]['word']} {rows[0]['before']:.1%}" in cli("inspect", **flags).splitlines()[3]


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("bert", "He left.", r"item 2: .* needs one \[MASK\], and 'He left.' has 0"),
        ("bert", "[MASK] [MASK].", "item 2: .* has 2"),
        ("bert", "[MASK]" + " map" * 200, "item 2: .* is longer than"),
        ("gpt2", "[MASK] left.", "item 2: a causal model needs some words"),
    ],
)
def test_a_bad_prompt_is_named(name, prompt, message, loaded):
    with pytest.raises(BiasVecError, match=message):
        metrics.compare_fills(loaded[name], loaded[name].params, [PROMPTS[1], prompt])


def test_a_tokenizer_that_splits_special_tokens_still_gets_its_mask(bert, folders, tmp_path):
    copy = shutil.copytree(folders["bert"], tmp_path / "bert")
    transformers.AutoTokenizer.from_pretrained(copy, split_special_tokens=True).save_pretrained(copy)
    splitting = models.load(copy)
    assert bert.tokenizer.mask_id not in splitting.tokenizer.pieces(bert.tokenizer.mask_token)
    assert metrics.compare_fills(splitting, bert.params, PROMPTS) == metrics.compare_fills(bert, bert.params, PROMPTS)


def test_weights_that_give_no_probabilities_are_refused(bert):
    with pytest.raises(BiasVecError, match="not finite"):
        metrics.compare_fills(bert, vectors.scale(bert.params, float("nan")), PROMPTS)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_report_shows_what_inspect_computes_and_its_command_exports_that_edit(launch, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workdir = "it's $HOME; a grid"
    launch(workdir=workdir, choose_by="lm_loss", status=1)
    assert "Unknown scored metric for --choose_by" in cli.log and "Training" not in cli.log

    # Of two opposite edits, one lowers the perplexity, and so is chosen.
    (tmp_path / "inspected.py").write_text(
        "from biasvec_jax import methods, vectors\n"
        "class Added(methods.BiasVector):\n"
        "    def edit(self, fitted):\n"
        "        return methods.Edit(vectors.scale(fitted[0], -1))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    scoring = {"metrics": "perplexity", "perplexity_corpus": "neutral", "choose_by": "perplexity", "max_loss_rise": 1}
    launch(workdir=workdir, lambdas="0.123456789", methods="bias_vector,inspected:Added", **scoring)
    command = re.search("To export it:\n(.*)", cli.out.replace("\\\n", ""))[1]
    command = command.replace("MODULE:ATTRIBUTE", "inspected:Added")
    _, name, *arguments = shlex.split(command)
    assert main.execute([name, *arguments]) == 0, cli.log
    assert models.load("debiased").provenance["lambda"] == 0.123456789

    report = Report(Study.load(workdir))
    (edit,) = (one for one in report.summary.conditions if one.method == models.load("debiased").provenance["method"])
    stored = fills.stored(report.summary, edit)
    picked = [argument for argument in arguments if not argument.startswith("--out")]
    flags = dict(argument.removeprefix("--").split("=", 1) for argument in picked)
    assert cli.rows("inspect", **flags, prompts=BUNDLED / "prompts.txt") == stored
    first = stored[0]
    assert first["after"] == pytest.approx(theirs("debiased", first["prompt"], False)[first["token"]], rel=1e-3)
    assert first["prompt"] in (tmp_path / workdir / "report.html").read_text()
    # The store remembers --choose_by, so the report's choice needs no flag but the code of the user's method.
    assert "added is your own method" in cli.error("inspect", workdir=workdir, prompts=BUNDLED / "prompts.txt")
