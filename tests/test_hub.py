"""Models from a stand-in for the Hub on loopback, through the Hub's real client, and what they can come with."""

import errno
import hashlib
import http.server
import json
import os
import shutil
import threading
import types
import urllib.parse

import huggingface_hub
import pytest

from biasvec_jax import models
from biasvec_jax.errors import BiasVecError, DiskFull

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """Serves `lab/model`. Its tokenizer is cased in `main`, and has no config in `refs/pr/1`."""
    plain = {name: (folders["bert"] / name).read_bytes() for name in ("config.json", "model.safetensors", "vocab.txt")}
    trees = {"a" * 40: plain | {"tokenizer_config.json": b'{"do_lower_case": false}'}, "b" * 40: plain}
    state = types.SimpleNamespace(asked=[], busy_for=[], cache=tmp_path / "hub")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            parts = urllib.parse.urlsplit(self.path).path.removeprefix("/api/models").split("/")
            route, revision, name = parts[3], urllib.parse.unquote(parts[4]), "/".join(parts[5:])
            commit = COMMITS.get(revision, revision)
            state.asked.append(route)
            if route in state.busy_for:
                state.busy_for.remove(route)
                return self.answer(429, b"", {"Retry-After": "7"})
            if route == "revision":
                return self.answer(200, json.dumps({"id": "lab/model", "sha": commit}).encode(), {})
            if route == "tree":
                files = [{"type": "file", "path": n, "size": len(b), "oid": oid(b)} for n, b in trees[commit].items()]
                return self.answer(200, json.dumps(files).encode(), {})
            if name not in trees[commit]:
                return self.answer(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})
            return self.answer(200, trees[commit][name], {"X-Repo-Commit": commit, "ETag": oid(trees[commit][name])})

        def answer(self, status, body, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            return body

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(state.cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield state
    server.shutdown()
    server.server_close()


def oid(content):
    return hashlib.sha1(content).hexdigest()


def is_cased(model):
    return model.tokenizer.pieces("He") != model.tokenizer.pieces("he")


def test_a_pull_request_is_a_revision_and_is_then_read_from_the_cache(hub):
    model = models.load("lab/model@refs/pr/1")
    assert (model.name, model.source, is_cased(model)) == ("lab/model", f"lab/model@{'b' * 40}", False)
    hub.asked.clear()
    assert models.load("lab/model@refs/pr/1").identity == model.identity
    assert not hub.asked, "the cache knows that this commit has no tokenizer_config.json"


def test_a_snapshot_without_its_tokenizer_config_is_completed_or_refused(hub, monkeypatch):
    for name in ("config.json", "model.safetensors", "vocab.txt"):
        huggingface_hub.hf_hub_download("lab/model", name)
    with monkeypatch.context() as offline, pytest.raises(BiasVecError, match="biasvec fetch --models=lab/model"):
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        models.load("lab/model")
    assert is_cased(models.load("lab/model"))
    next(hub.cache.rglob("tokenizer_config.json")).unlink()
    assert is_cased(models.load("lab/model"))


@pytest.mark.parametrize("route", ["resolve", "tree"])
def test_a_busy_hub_is_asked_again_when_it_says(route, hub, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    hub.busy_for += [route, route]
    assert models.load("lab/model").source == f"lab/model@{'a' * 40}"
    assert max(waits) >= 7


def test_a_quota_in_the_cache_is_not_blamed_on_the_network(hub, monkeypatch):
    def download(*_, **__):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(DiskFull, match=f"Cannot write lab/model to {hub.cache}"):
        models.load("lab/model")


def test_a_tokenizer_that_exists_only_in_python_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["bert"], tmp_path / "m")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(BiasVecError, match="BertJapaneseTokenizer, which exists only in Python"):
        models.load(folder).tokenizer.encode(["He left."])


def test_a_tokenizer_that_is_only_a_sentencepiece_model_is_read(folders, tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    folder = shutil.copytree(folders["albert"], tmp_path / "m", ignore=shutil.ignore_patterns("token*", "vocab*"))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the nurse said that she was late", "the doctor said that he was early"]),
        model_prefix=str(folder / "spiece"),
        vocab_size=25,
        hard_vocab_limit=False,
        control_symbols=["<pad>", "[CLS]", "[SEP]", "[MASK]"],
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")).encode("the nurse was early")
    assert models.load(folder).tokenizer.pieces("the nurse was early") == expected


def test_a_gpt2_that_attends_both_ways_is_refused(folders, tmp_path):
    folder = shutil.copytree(folders["gpt2"], tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"is_causal": False}))
    with pytest.raises(BiasVecError, match="is_causal is False, and only True"):
        models.load(folder)
