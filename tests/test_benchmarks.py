"""Both sides of each benchmark do the same work. Nothing here looks at a time."""

import json

import ours
import peers
import pytest
import speed
import tiny
import transformers


@pytest.mark.parametrize("name", ours.WORKERS)
@pytest.mark.slow
def test_we_agree_with_the_peer(name, folders, public_data, monkeypatch, tmp_path):
    monkeypatch.setenv("BIASVEC_DATA_DIR", str(public_data))
    if name in ("one_more_lambda", "permutations"):
        tests = ours.data.load_tests(["sent-weat7", "sent-weat8"])
        monkeypatch.setattr(ours.data, "load_tests", lambda *_: tests)
    options = {"model": str(folders["bert"]), "precision": "float32", "steps": 1, "sample": 20, "cells": 3}
    options |= {"suite": "gender", "table": "sst2"}
    if name == "bbq":
        pytest.importorskip("lm_eval")
        options |= {"decoder": str(folders["llama"]), "items": 8}
    if name == "generate":
        options |= {"decoder": str(folders["llama"]), "tokens": 4}
    if name == "task":
        options["classifier"] = str(tiny.save("bert", tmp_path / "m", transformers.AutoModelForSequenceClassification))
        options["table"] = str(tmp_path / "t.csv")
        (tmp_path / "t.csv").write_text("\n".join(["text", *tiny.SENTENCES]))
    mine = json.loads(json.dumps(ours.WORKERS[name](**options)))
    theirs = peers.WORKERS[name](**options, **mine.get("inputs", {}), draws=1000)
    assert theirs["values"]
    assert speed.difference(mine, theirs) < speed.WORK[name].tolerance
