"""Finds a model's files in a local folder, in the Hugging Face cache or on the Hub."""

import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import huggingface_hub
import huggingface_hub.errors

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, disk_full, first_line
from biasvec_jax.storage.files import Json

log = logging.getLogger(__name__)

CARD, PROVENANCE, MODULES = "README.md", "biasvec.json", "modules.json"
SENTENCEPIECE, SPM = "sentencepiece.bpe.model", "spm.model"
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", SENTENCEPIECE, SPM)
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
ADAPTER, _TOKENIZER_CONFIG = "adapter_config.json", "tokenizer_config.json"
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
# "Side files" are the files other than the weights that an export copies: anything that may be a setting, a template or
# a condition of use. An export also copies the folders that `MODULES` lists.
_SIDE_FILES = (
    *(f"*.{suffix}" for suffix in "json txt md jinja yaml yml toml model tiktoken".split()),
    *("LICEN[CS]E*", "NOTICE*", "COPYING*", "*POLICY*", "TERMS*", "chat_template.*", "additional_chat_templates/*"),
)
# These files are not copied, because they describe the original weights or the run that trained them.
_OUTDATED = (CARD, PROVENANCE, ADAPTER, "*.index.json", "trainer_state.json", "*_results.json")
_LARGEST_SIDE_FILE = 2**26  # In bytes. A larger file is assumed to be data, unless it is a tokenizer file.


def locate(name: str, check_config: Callable[[Path], object]) -> tuple[Path, str]:
    """Returns the folder that holds the model `name`, and its exact source: an absolute path, or `id@commit`.

    A cached snapshot is used without contacting the Hub, so a model cannot change in the middle of a study. Before the
    weights are downloaded, `check_config` is called with the path of `config.json`, and may raise an error to stop the
    download.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        _refuse_adapter(folder, name)
        return folder, str(folder.resolve())
    repo, _, revision = name.partition("@")
    if folder.exists() or name.startswith((".", "/", "~")) or repo.count("/") > 1:
        raise BiasVecError(f"{name} is not a folder. A model is a Hub id, or a folder that holds config.json.")
    with _explaining_hub_errors(name):
        config = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
    if isinstance(config, str) and _is_fully_cached(repo, Path(config).parent):
        folder = Path(config).parent
    else:
        folder = _fetch(name, check_config)
    _refuse_adapter(folder, name)
    return folder, f"{repo}@{folder.name}"


def hub_id(source: str) -> str | None:
    """Returns the Hub repository id in a source from `locate`, or None for a local folder."""
    return None if Path(source).is_absolute() else source.partition("@")[0]


@functools.cache
def complete(folder: Path, source: str) -> None:
    """Downloads the side files of a cached snapshot that lacks its model card or its modules.

    A snapshot that transformers has cached, for example, has no model card.
    """
    repo = hub_id(source)
    if not repo or ((folder / CARD).exists() and _has_its_modules(folder)):
        return
    try:
        # This call fails without a network, whereas a download would silently return the incomplete snapshot.
        huggingface_hub.list_repo_files(repo, revision=folder.name)
        # An extra tokenizer file would change the model's identity, so its stored results would no longer be found.
        _download(repo, folder, _SIDE_FILES, exclude=TOKENIZER_FILES)
    except Exception as error:  # The Hub client's errors have no common base.
        log.warning(
            "The cached copy of %s may lack its licence and any sentence-transformers modules, and the Hub did not "
            "supply them (%s). Run `biasvec fetch --models=%s` where there is a network.",
            *(repo, first_line(error), source),
        )


def side_files(folder: Path) -> dict[str, bytes]:
    """Returns the content of each file that an export copies, by its path within the folder."""
    paths = [
        path
        for pattern in (*_SIDE_FILES, *_module_files(folder))
        for path in sorted(folder.glob(pattern))
        if not any(map(path.match, (".*", *_OUTDATED)))
        and path.is_file()
        and (path.name in TOKENIZER_FILES or path.stat().st_size <= _LARGEST_SIDE_FILE)
    ]
    paths += [path for module in module_folders(folder) for path in sorted((folder / module).rglob("*"))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def files_left_out(folder: Path) -> list[str]:
    """Returns the files and subfolders of `folder` that an export neither copies nor writes again."""
    known = {Path(path).parts[0] for path in (*side_files(folder), *module_folders(folder))}
    known |= {*(path.name for path in folder.glob(_WEIGHTS)), CARD, PROVENANCE, _INDEX, "loss.csv"}
    return sorted(path.name for path in folder.glob("[!.]*") if path.name not in known)


def module_file_pattern(folder: Path) -> re.Pattern[str]:
    """Matches the side files that decide what a sentence-transformers model's modules compute."""
    folders = [f"{re.escape(Path(module).as_posix())}/" for module in module_folders(folder)]
    return re.compile("|".join([*folders, r"sentence_\w*_config\.json", r"config_sentence_transformers\.json"]))


def own_code_message(place: object) -> str:
    return (
        f"{place} has an auto_map, so the model is normally loaded with custom code, which biasvec never runs. If the "
        "built-in class of transformers computes the same thing, delete auto_map from a copy of that file."
    )


def modules(folder: Path) -> list[Json]:
    """Returns the entries of a sentence-transformers model's `modules.json`, or an empty list for any other model."""
    listed = reading.read_json(folder / MODULES) if (folder / MODULES).exists() else []
    if not isinstance(listed, list) or not all(map(_is_module, listed)):
        raise BiasVecError(f"{folder / MODULES} must list modules, each with a `type` and a `path` within its folder.")
    return listed


def module_folders(folder: Path) -> list[str]:
    """Returns the subfolders of the sentence-transformers modules. A module without settings may lack its folder."""
    return [module["path"] for module in modules(folder) if Path(module["path"]).parts]


def _module_files(folder: Path) -> list[str]:
    """Returns the Python files of the model's custom modules. They are copied to an export, and never run."""
    names = (re.fullmatch(r"(\w+)\.\w+", module["type"]) for module in modules(folder))
    return [f"{name[1]}.py" for name in names if name]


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


def _refuse_adapter(folder: Path, name: str) -> None:
    """Raises an error if the folder holds a PEFT adapter.

    transformers would apply the adapter on loading, so the weights alone are not the model that its users get.
    """
    if (folder / ADAPTER).exists():
        raise BiasVecError(
            f"{name} holds a PEFT adapter ({ADAPTER}), which biasvec treats as a vector, not as a model. Pass a "
            "folder that holds only the adapter as --vector, where λ = -1 gives the adapted model, or as --tuned to "
            "`biasvec vector`."
        )


@contextlib.contextmanager
def _explaining_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BiasVecError:
        raise
    except huggingface_hub.errors.GatedRepoError as error:
        raise BiasVecError(
            f"{name} is a gated model. Accept its terms on its page of the Hugging Face Hub, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        ) from error
    except Exception as error:  # The Hub client's errors have no common base.
        raise disk_full(error, f"{name} to {huggingface_hub.constants.HF_HUB_CACHE}") or BiasVecError(
            f"The model {name!r} is not a local folder, and the Hub did not supply it ({first_line(error)}). Check "
            f"the spelling and the network. For an offline machine, run `biasvec fetch --models={name}` where there "
            "is a network."
        ) from error


def _fetch(name: str, check_config: Callable[[Path], object]) -> Path:
    """Downloads the model's files that are not yet cached, and returns the folder of its snapshot."""
    repo, _, revision = name.partition("@")
    with _explaining_hub_errors(name):
        config = Path(huggingface_hub.hf_hub_download(repo, "config.json", revision=revision or None))
    check_config(config)
    log.info("Downloading %s", name)
    with _explaining_hub_errors(name):
        _download(repo, config.parent, [*_SIDE_FILES, _WEIGHTS])
    if _may_lack_tokenizer_config(repo, config.parent):  # Offline, the download silently does nothing.
        raise BiasVecError(
            f"The cached copy of {name} has no {_TOKENIZER_CONFIG}, and the Hub cannot be asked whether the model has "
            f"one. Without it, a cased model would lower-case its text. Run `biasvec fetch --models={name}` where "
            "there is a network."
        )
    return config.parent


def _download(repo: str, snapshot: Path, wanted: Sequence[str], exclude: Sequence[str] = ()) -> None:
    """Downloads the `wanted` files into a cached snapshot, from that snapshot's commit.

    The sentence-transformers modules need a second download, because `modules.json` only arrives with the first.
    """
    # In the Hub client, * also matches a slash, so the patterns would match many files in these subfolders.
    others = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*/*", *exclude]
    huggingface_hub.snapshot_download(repo, revision=snapshot.name, allow_patterns=list(wanted), ignore_patterns=others)
    patterns = [*(f"{module}/*" for module in module_folders(snapshot)), *_module_files(snapshot)]
    if patterns:
        huggingface_hub.snapshot_download(repo, revision=snapshot.name, allow_patterns=patterns)


def _is_fully_cached(repo: str, folder: Path) -> bool:
    """Whether the cached snapshot has weights and a tokenizer. Other tools and interrupted downloads can leave gaps."""
    try:
        weights = weight_files(folder)
    except BiasVecError:
        return False
    has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
    return has_vocabulary and all(file.exists() for file in weights) and not _may_lack_tokenizer_config(repo, folder)


def _may_lack_tokenizer_config(repo: str, snapshot: Path) -> bool:
    """Whether the repository may have a `tokenizer_config.json` that is missing from the cache.

    Some models have no such file. The cache records that with a marker if the file was ever requested, and otherwise in
    its list of the repository's files.
    """
    if huggingface_hub.try_to_load_from_cache(repo, _TOKENIZER_CONFIG, revision=snapshot.name) is not None:
        return False
    try:
        listed = huggingface_hub.get_cached_repo_tree(repo, revision=snapshot.name)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return True
    return any(file.path == _TOKENIZER_CONFIG for file in listed)


def _has_its_modules(folder: Path) -> bool:
    """Whether every sentence-transformers module has its config on disk. Only `Normalize` needs no config."""
    return all((folder / path / "config.json").exists() or "Normalize" in path for path in module_folders(folder))


def _is_module(entry: object) -> bool:
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
        return False
    return not Path(entry["path"]).is_absolute() and ".." not in Path(entry["path"]).parts
