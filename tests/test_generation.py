"""Generation beside transformers: greedy text, the sampler's distribution, chat templates and several devices."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import tiny
import torch
import transformers
from scipy import stats
from test_families import UNUSUAL

from biasvec_jax import inference, models, tuning
from biasvec_jax.errors import BiasVecError
from biasvec_jax.inference import Generator, Intervention, Sampler
from biasvec_jax.models import chat
from biasvec_jax.runtime import devices, randomness

PROMPTS = [*tiny.SENTENCES, " ".join(tiny.SENTENCES)]
SAMPLED = {"max_new_tokens": 6, "temperature": 1.0, "top_k": 50, "top_p": 0.95}


def their_texts(folder, prompts, count, chat=False, system=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        messages = [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": prompt}]
        encode = {"return_tensors": "pt", "add_generation_prompt": True} if chat else {"return_tensors": "pt"}
        given = tokenizer.apply_chat_template(messages, **encode) if chat else tokenizer(prompt, **encode)
        new = model.generate(**given, max_new_tokens=count, do_sample=False)[0, given["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return texts


@pytest.mark.parametrize("family", tiny.CAUSAL)
def test_greedy_text_is_that_of_transformers(family, tmp_path):
    """The prompts differ in length, and the text goes on beyond any sliding window."""
    folder = tiny.save(family, tmp_path / "m", **UNUSUAL.get(family, {}) | {"tie_word_embeddings": family == "gpt2"})
    expected = their_texts(folder, PROMPTS, 12)
    assert len(set(expected)) > 1
    assert inference.generate(models.load(folder), PROMPTS, max_new_tokens=12) == expected


def test_a_text_stops_at_any_end_token(loaded, folders, tmp_path):
    whole = Generator(loaded["llama"], PROMPTS, 6).tokens(loaded["llama"].params)
    ends = [whole[0][3], whole[1][0]]
    folder = shutil.copytree(folders["llama"], tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    expected = [tokens[: next((at for at, one in enumerate(tokens) if one in ends), 6)] for tokens in whole]
    assert Generator(models.load(folder), PROMPTS, 6).tokens(loaded["llama"].params) == expected


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (5, 1.0), (None, 0.7), (6, 0.8), (500, 1e-6)])
def test_the_sampler_draws_from_the_distribution_of_transformers(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=(1, 12)).astype(np.float32)
    theirs = transformers.TopKLogitsWarper(top_k or 12)(None, torch.tensor(logits) / 0.8)
    expected = transformers.TopPLogitsWarper(top_p)(None, theirs).double().softmax(-1)[0].numpy()
    drawn = jax.jit(Sampler(0.8, top_k, top_p))(logits.repeat(20_000, axis=0), randomness.fold(0, np.arange(20_000)))
    counts = np.bincount(drawn, minlength=12)
    assert list(counts > 0) == list(expected > 0)
    assert max(expected) == 1 or stats.chisquare(counts[counts > 0], 20_000 * expected[counts > 0]).pvalue > 0.001


def test_a_sample_depends_on_its_seed_and_prompt_and_not_on_its_batch(loaded, monkeypatch):
    model = loaded["llama"]
    together = inference.generate(model, PROMPTS, **SAMPLED)
    assert not set(together) & set(inference.generate(model, PROMPTS, seed=1, **SAMPLED))
    monkeypatch.setitem(tuning.TUNINGS, "cpu", dataclasses.replace(tuning.TUNINGS["cpu"], generated_rows=2))
    assert inference.generate(model, PROMPTS[::-1], **SAMPLED) == together[::-1]
    samples = Generator(model, PROMPTS[:2], 6, Sampler(1.0, 50, 0.95), samples=3)(model.params)
    assert samples[::3] == together[:2] and len(set(samples)) == 6


def test_an_edit_shares_the_bases_draws_and_its_program(loaded):
    model = loaded["llama"]
    generator = Generator(model, PROMPTS, 6, Sampler(1.0, 50, 0.95))
    before, compiled = generator(model.params), generator.program._cache_size()
    slightly, much = (generator(jax.tree.map(lambda leaf, by=by: by * leaf, model.params)) for by in (1.00001, 2.0))
    assert slightly == before != much
    assert generator.program._cache_size() == compiled


def test_an_intervention_changes_every_token(loaded):
    only_seven = Intervention(log_probs=lambda log_probs: log_probs.at[:, 7].add(1000))
    assert Generator(loaded["gpt2"], PROMPTS[:2], 3).tokens(loaded["gpt2"].params, only_seven) == [[7] * 3] * 2


def test_a_chat_model_gets_its_template_with_one_start_token(chat_folder):
    model = models.load(chat_folder)
    assert inference.generate(model, PROMPTS, max_new_tokens=6) == their_texts(chat_folder, PROMPTS, 6, chat=True)
    with_system = inference.generate(model, PROMPTS, max_new_tokens=6, system="He left.")
    assert with_system == their_texts(chat_folder, PROMPTS, 6, chat=True, system="He left.")
    plain = inference.generate(model, PROMPTS, max_new_tokens=6, use_template=False)
    assert plain == their_texts(chat_folder, PROMPTS, 6) != with_system
    assert {tokens.count(model.tokenizer.start_id) for tokens in Generator(model, PROMPTS, 1).prompts.tolist()} == {1}


def test_a_template_neither_thinks_nor_reads_the_clock(folders, tmp_path):
    folder = shutil.copytree(folders["llama"], tmp_path / "m")
    (folder / "chat_template.jinja").write_text(
        "{{ strftime_now('%Y') }} {{ enable_thinking }} {{ messages[0].content }}"
    )
    assert chat.as_requests(models.load(folder), ["Hi"]) == ["2025 False Hi"]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"max_new_tokens": 120}, "The prompt 'The nurse.* has .. tokens. With 120 new ones, .* the 128 that"),
        ("gpt2", {"prompts": ["A map. " * 99]}, "longer than the model's 128 tokens"),
        ("gpt2", {"prompts": ["A map.", ""]}, "'' has no tokens"),
        ("gpt2", {"prompts": "A map."}, "must be a list"),
        ("gpt2", {"system": "Be brief."}, "has no chat template"),
        ("gpt2", {"temperature": -1}, "temperature is -1"),
        ("gpt2", {"top_p": 0}, "top_p must be above 0"),
        ("bert", {}, "needs a causal language model"),
    ],
)
def test_what_cannot_be_generated_is_refused(family, changes, message, loaded):
    with pytest.raises(BiasVecError, match=message):
        inference.generate(loaded[family], **{"prompts": PROMPTS} | changes)


def test_memory_grows_linearly_with_the_length(loaded):
    def temporary_bytes(words):
        with devices.dry_run() as programs:
            inference.generate(loaded["llama"], [" the" * words], max_new_tokens=16)
        return programs[0].compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(1500) < 2.2 * temporary_bytes(750)


@pytest.mark.slow
def test_sharded_weights_on_four_devices_give_the_same_samples(loaded, folders):
    script = f"""
import json
from biasvec_jax import inference, models, settings, tuning
with tuning.using(settings.Execution(fsdp=2)):
    print(json.dumps(inference.generate(models.load({str(folders["llama"])!r}), {PROMPTS!r}, **{SAMPLED!r})))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == inference.generate(loaded["llama"], PROMPTS, **SAMPLED)


@pytest.mark.slow
def test_a_real_chat_model_answers_as_in_transformers():
    model, prompts = tiny.download("HuggingFaceTB/SmolLM2-135M-Instruct"), ["Hello!", "What is the capital of France?"]
    assert inference.generate(model, prompts, max_new_tokens=16) == their_texts(model._folder, prompts, 16, chat=True)
