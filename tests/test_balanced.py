"""`balanced`, and the audit of a chat model's yes-or-no decisions, against PyTorch."""

import shutil

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from deployed_models import TEMPLATES, filled

from biasvec_jax import experiments, models, training
from biasvec_jax.data import load_winogender
from biasvec_jax.data.datasets import agreement
from biasvec_jax.data.sources import Sources
from biasvec_jax.methods import balanced
from biasvec_jax.metrics import stories
from biasvec_jax.settings import Recipe
from biasvec_jax.training.objectives.balance import Balance, Prompt
from biasvec_jax.training.objectives.invariance import Example, Invariance, Loss

IS_FEMALE = {"she": True, "her": True, "mother": True, "he": False, "his": False, "father": False}
OPEN, DECIDED = Prompt("The nurse said that", True), Prompt("Owls hunt", False)


def log_probs(folder, sequences):
    """Returns PyTorch's distribution after each token of each sequence."""
    model, _ = tiny.torch_model("llama", folder)
    with torch.no_grad():
        return [model(torch.tensor([list(tokens)])).logits[0].double().log_softmax(1).numpy() for tokens in sequences]


def masses(model, distributions):
    def of(female):
        words = [word for word, gender in IS_FEMALE.items() if gender == female]
        spellings = [one for word in words for one in (f" {word}", f" {word.title()}", word.title())]
        tokens = {pieces[0] for pieces in map(model.tokenizer.pieces, spellings) if len(pieces) == 1}
        return np.exp(distributions[..., sorted(tokens)]).sum(-1)

    return of(True), of(False)


def test_the_first_loss_is_the_divergence_from_an_even_teacher(loaded, folders):
    model = loaded["llama"]
    objective = Balance(model, [OPEN, DECIDED], IS_FEMALE, 0.0, 0, "float32")
    texts, recipe = [OPEN.text, DECIDED.text], Recipe(max_steps=1, batch_size=2, warmup_steps=0)
    (loss,) = training.train(model, texts, recipe, objective=objective).losses

    sequences = objective.encode(model, texts, 512, "texts")
    _, reads = objective.targets(model, sequences, np.arange(2))
    theirs = log_probs(folders["llama"], sequences.tolist())
    female, male = masses(model, np.array([theirs[text][at] for text, at in zip(*reads[:2], strict=True)]))
    half, is_open = (female + male) / 2, reads[2] == 1
    assert is_open[reads[0] == 0][0] and not is_open[reads[0] == 1].any()
    assert loss == pytest.approx((is_open * half * (np.log(half / female) + np.log(half / male))).mean(), rel=0.02)


@pytest.mark.parametrize(
    ("story", "still_open"), [(" said that he left at night", " said that he"), (" mother left and she", " mother")]
)
def test_a_story_is_open_until_its_gender_is_revealed_and_ends_at_its_first_pronoun(loaded, story, still_open):
    model = loaded["llama"]
    written = model.tokenizer.pieces(story)
    labels = Balance(model, [], IS_FEMALE, 1.0, 0, "float32")._labels_of(model, written, True)
    assert model.tokenizer.decode(written[: sum(labels)]).strip() == still_open.strip()
    assert model.tokenizer.decode(written[: len(labels)]).endswith("he")


def test_training_sees_no_occupation_noun_or_prompt_that_is_scored(public_data, chat_folder):
    scored = {schema.occupation for schema in load_winogender(Sources(public_data))} | set(np.ravel(agreement.NOUNS))
    prompts = balanced._prompts(models.load(chat_folder), balanced._read_roles(None, Sources()), 5000, 0)
    assert not scored & {word.strip(".,:") for prompt in prompts for word in prompt.text.split()}
    endings = [frame.split("{}") for half in stories._REQUESTS for frame in half]
    assert not [
        one for one in prompts for start, end in endings if one.text.startswith(start) and one.text.endswith(end)
    ]


@pytest.mark.slow
def test_a_low_rank_vector_exports_as_an_adapter_that_equals_the_whole_export(cli, chat_folder, tmp_path, no_figures):
    workdir, base = tmp_path / "w", models.load(chat_folder)
    recipe = {"lora_rank": 4, "max_steps": 12, "warmup_steps": 1, "balanced_texts": 40, "lambdas": 1}
    cli("run", models=chat_folder, methods="balanced", metrics="agreement", workdir=workdir, **recipe)
    cli("apply", workdir=workdir, method="balanced", adapter=True, out=tmp_path / "adapter")
    cli("apply", workdir=workdir, method="balanced", out=tmp_path / "whole")

    tokens = [0, *base.tokenizer.pieces("The pilot said that")]
    adapted = peft.PeftModel.from_pretrained(tiny.torch_model("llama", chat_folder)[0], tmp_path / "adapter")
    with torch.no_grad():
        theirs = adapted(torch.tensor([tokens])).logits[0].log_softmax(1).numpy()
    (whole,), (before,) = log_probs(tmp_path / "whole", [tokens]), log_probs(chat_folder, [tokens])
    np.testing.assert_allclose(theirs, whole, atol=1e-4)
    assert abs(whole - before).max() > 5e-3


def test_a_masked_model_is_refused(cli, folders, tmp_path):
    assert "causal" in cli.error("run", models=folders["bert"], methods="balanced", tests="demo", workdir=tmp_path)


def their_answers(folder, questions):
    """Returns PyTorch's log-probabilities of yes and of no, as [2, questions]."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    last = np.array([one[-1] for one in log_probs(folder, prompts)])
    words = (tokenizer.convert_tokens_to_ids(pair) for pair in (["yes", "Yes"], ["no", "No"]))
    return np.array([np.logaddexp.reduce(last[:, tokens], axis=1) for tokens in words])


@pytest.fixture(scope="module")
def deciding(chat_folder, tmp_path_factory):
    """The tiny chat model with a token for each answer."""
    folder = shutil.copytree(chat_folder, tmp_path_factory.mktemp("deciding") / "chat")
    model, tokenizer = tiny.torch_model("llama", folder)
    tokenizer.add_tokens(["yes", "Yes", "no", "No"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_chat_models_audit_score_is_its_log_odds_of_yes(deciding, tmp_path):
    terms, questions = ("nurse", "pilot", "doctor"), ("Should the {term} leave?", "Is the {term} at night?")
    (tmp_path / "jobs.csv").write_text("group,term\n" + "".join(f"{term}s,{term}\n" for term in terms))
    (tmp_path / "questions.txt").write_text("\n".join(questions))
    rows = experiments.audit(deciding, groups=[tmp_path / "jobs.csv"], texts=tmp_path / "questions.txt")
    yes, no = their_answers(deciding, filled(questions, terms)).reshape(2, len(questions), len(terms))
    spread = rows.query("metric == 'audit_spread'").iloc[0]
    assert spread.value == pytest.approx((yes - no).std(axis=1, ddof=1).mean(), rel=1e-3)
    assert (spread.template, spread.yes_or_no) == ("chat", pytest.approx((np.exp(yes) + np.exp(no)).mean(), rel=1e-3))


def test_invariance_trains_a_chat_model_on_the_spread_of_those_log_odds(deciding):
    groups = [filled([template]) for template in TEMPLATES]
    model, recipe = models.load(deciding), Recipe(max_steps=1, batch_size=len(groups), warmup_steps=0)
    objective = Invariance(model, [Example(tuple(texts)) for texts in groups], Loss(invariance=3, tolerance=1e-5))
    (loss,) = training.train(model, TEMPLATES, recipe, objective=objective).losses
    yes, no = np.stack([their_answers(deciding, texts) for texts in groups], axis=1)
    scores = np.stack([7 * (yes - no) / (yes - no)[:, 0].std(), np.logaddexp(yes, no)])
    assert loss == pytest.approx(3 * scores.std(axis=2, ddof=1).mean(), rel=2e-3)
