"""Finds a model's files: a local folder, the Hugging Face cache, or the Hub."""

import logging
from pathlib import Path

import huggingface_hub

from biasvec_jax.data import reading
from biasvec_jax.errors import BiasVecError, first_line

log = logging.getLogger(__name__)

VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
SIDE_FILES = (*TOKENIZER_FILES, "generation_config.json")
_INDEX = "model.safetensors.index.json"
_WANTED = ["config.json", "biasvec.json", "model*.safetensors", _INDEX, *SIDE_FILES]


def locate(name: str) -> tuple[Path, str]:
    """The folder of `name`, and a name that pins it: an absolute path, or `id@commit`.

    A cached snapshot is used without asking the Hub, so a model cannot change under a running study.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder, str(folder.resolve())
    if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise BiasVecError(f"{name} is not a folder. A model is a Hub id, or a folder that holds config.json.")
    repo, _, revision = name.partition("@")
    try:
        config = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
        if isinstance(config, str) and _is_whole(Path(config).parent):
            folder = Path(config).parent
        else:
            log.info("Downloading %s", name)
            folder = Path(huggingface_hub.snapshot_download(repo, revision=revision or None, allow_patterns=_WANTED))
    except Exception as error:  # The Hub client's errors have no common base.
        raise BiasVecError(
            f"The model {name!r} is not a local folder, and the Hub did not supply it "
            f"({first_line(error)}). Check the spelling and the network. "
            f"For an offline machine, run `biasvec fetch --models={name}` where there is one."
        ) from error
    return folder, f"{repo}@{folder.name}"


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / _INDEX).exists():
        index = reading.read_json(folder / _INDEX)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise BiasVecError(f"{folder / _INDEX} has no `weight_map`.")
        return [folder / shard for shard in sorted(set(index["weight_map"].values()))]
    raise BiasVecError(
        f"{folder} has no model.safetensors. If the weights are a pytorch_model.bin, convert them with transformers' "
        "save_pretrained(): that file is a pickle, which can run code, and is never opened here."
    )


def _is_whole(folder: Path) -> bool:
    """Another tool, or a cut-off download, may have cached only some of a snapshot's files."""
    try:
        weights = weight_files(folder)
    except BiasVecError:
        return False
    has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
    return has_vocabulary and all(file.exists() for file in weights)
