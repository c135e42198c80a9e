"""Finds a model's files: a local folder, the Hugging Face cache, or the Hub."""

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
SENTENCEPIECE = "sentencepiece.bpe.model"
VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", SENTENCEPIECE)
TOKENIZER_FILES = (*VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
ADAPTER, _TOKENIZER_CONFIG = "adapter_config.json", "tokenizer_config.json"
_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
# Patterns of the files beside the weights that an export keeps: whatever may be a setting, a template or a condition of
# use. It keeps the folders that `MODULES` names, too.
_SIDE_FILES = (
    *(f"*.{suffix}" for suffix in "json txt md jinja yaml yml toml model tiktoken".split()),
    *("LICEN[CS]E*", "NOTICE*", "COPYING*", "*POLICY*", "TERMS*", "chat_template.*", "additional_chat_templates/*"),
)
# These describe the old weights, or the run that made them.
_OUTDATED = (CARD, PROVENANCE, ADAPTER, "*.index.json", "trainer_state.json", "*_results.json")
_LARGEST_SIDE_FILE = 2**26  # Anything larger is data, unless it is the tokenizer's.


def locate(name: str, check_config: Callable[[Path], object]) -> tuple[Path, str]:
    """The folder of `name`, and a name that pins it: an absolute path, or `id@commit`.

    A cached snapshot is used without asking the Hub, so a model cannot change under a running study. Before a download,
    `check_config` is given the `config.json` alone, and may refuse it.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        _refuse_adapter(folder, name)
        return folder, str(folder.resolve())
    repo, _, revision = name.partition("@")
    if folder.exists() or name.startswith((".", "/", "~")) or repo.count("/") > 1:
        raise BiasVecError(f"{name} is not a folder. A model is a Hub id, or a folder that holds config.json.")
    with _asking_the_hub(name):
        config = huggingface_hub.try_to_load_from_cache(repo, "config.json", revision=revision or None)
    if isinstance(config, str) and _is_whole(repo, Path(config).parent):
        folder = Path(config).parent
    else:
        folder = _fetch(name, check_config)
    _refuse_adapter(folder, name)
    return folder, f"{repo}@{folder.name}"


def hub_id(source: str) -> str | None:
    """The repository in a name that `locate` has pinned, or None for a local folder."""
    return None if Path(source).is_absolute() else source.partition("@")[0]


@functools.cache
def complete(folder: Path, source: str) -> None:
    """Fetches the side files of a snapshot that lacks its card, as one that transformers has cached does."""
    repo = hub_id(source)
    if not repo or ((folder / CARD).exists() and _has_its_modules(folder)):
        return
    try:
        huggingface_hub.list_repo_files(repo, revision=folder.name)  # With no network, a download would pass silently.
        # Another file of the tokenizer would change the model's identity, and a store would no longer know it.
        _download(repo, folder, _SIDE_FILES, but=TOKENIZER_FILES)
    except Exception as error:  # The Hub client's errors have no common base.
        log.warning(
            "The cached copy of %s may lack its licence and any sentence-transformers modules, and the Hub did not "
            "supply them (%s). Run `biasvec fetch --models=%s` where there is a network.",
            *(repo, first_line(error), source),
        )


def side_files(folder: Path) -> dict[str, bytes]:
    """The content of each file that an export keeps, by its path within the folder."""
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
    """The files and subfolders of a folder that an export neither keeps nor writes anew."""
    known = {Path(path).parts[0] for path in (*side_files(folder), *module_folders(folder))}
    known |= {*(path.name for path in folder.glob(_WEIGHTS)), CARD, PROVENANCE, _INDEX, "loss.csv"}
    return sorted(path.name for path in folder.glob("[!.]*") if path.name not in known)


def module_file_pattern(folder: Path) -> re.Pattern[str]:
    """Matches the side files that decide what a sentence-transformers model's modules compute."""
    folders = [f"{re.escape(Path(module).as_posix())}/" for module in module_folders(folder)]
    return re.compile("|".join([*folders, r"sentence_\w*_config\.json", r"config_sentence_transformers\.json"]))


def own_code_message(place: object) -> str:
    return (
        f"{place} has an auto_map, so its users load it with code of its own, which is never run here. If the "
        "built-in class of transformers computes the same, delete auto_map from a copy of that file."
    )


def modules(folder: Path) -> list[Json]:
    """What a sentence-transformers model's `modules.json` lists. Any other model has none."""
    listed = reading.read_json(folder / MODULES) if (folder / MODULES).exists() else []
    if not isinstance(listed, list) or not all(map(_is_module, listed)):
        raise BiasVecError(f"{folder / MODULES} must list modules, each with a `type` and a `path` within its folder.")
    return listed


def module_folders(folder: Path) -> list[str]:
    """The subfolders of the modules. One that has no settings need not exist."""
    return [module["path"] for module in modules(folder) if Path(module["path"]).parts]


def _module_files(folder: Path) -> list[str]:
    """The code of any modules that are the model's own. It is carried to an export, and never run."""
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
    """transformers would apply it, so the weights alone are another model than the one that its users get."""
    if (folder / ADAPTER).exists():
        raise BiasVecError(
            f"{name} holds a PEFT adapter ({ADAPTER}), which is a vector and no model. Give a folder that holds the "
            "adapter alone as --vector, where λ = -1 is the adapted model, or as --tuned to `biasvec vector`."
        )


@contextlib.contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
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
            f"The model {name!r} is not a local folder, and the Hub did not supply it "
            f"({first_line(error)}). Check the spelling and the network. "
            f"For an offline machine, run `biasvec fetch --models={name}` where there is one."
        ) from error


def _fetch(name: str, check_config: Callable[[Path], object]) -> Path:
    """Downloads what the cache lacks of a model, and returns its snapshot."""
    repo, _, revision = name.partition("@")
    with _asking_the_hub(name):
        config = Path(huggingface_hub.hf_hub_download(repo, "config.json", revision=revision or None))
    check_config(config)
    log.info("Downloading %s", name)
    with _asking_the_hub(name):
        _download(repo, config.parent, [*_SIDE_FILES, _WEIGHTS])
    if _may_lack_tokenizer_config(repo, config.parent):  # With no network, a download passes silently.
        raise BiasVecError(
            f"The cached copy of {name} has no {_TOKENIZER_CONFIG}, and the Hub cannot be asked whether the model has "
            f"one. Without it, a cased model would lower-case its text. Run `biasvec fetch --models={name}` where "
            "there is a network."
        )
    return config.parent


def _download(repo: str, snapshot: Path, wanted: Sequence[str], but: Sequence[str] = ()) -> None:
    """Fills a snapshot of the cache from its own commit. Which modules there are is known only after the first part."""
    # The Hub client's * also matches a slash, and other formats' subfolders have many such files.
    others = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*/*", *but]
    huggingface_hub.snapshot_download(repo, revision=snapshot.name, allow_patterns=list(wanted), ignore_patterns=others)
    patterns = [*(f"{module}/*" for module in module_folders(snapshot)), *_module_files(snapshot)]
    if patterns:
        huggingface_hub.snapshot_download(repo, revision=snapshot.name, allow_patterns=patterns)


def _is_whole(repo: str, folder: Path) -> bool:
    """Another tool, or a cut-off download, may have cached only some of a snapshot's files."""
    try:
        weights = weight_files(folder)
    except BiasVecError:
        return False
    has_vocabulary = any((folder / name).exists() for name in VOCABULARIES)
    return has_vocabulary and all(file.exists() for file in weights) and not _may_lack_tokenizer_config(repo, folder)


def _may_lack_tokenizer_config(repo: str, snapshot: Path) -> bool:
    """Some models have none. The cache then says so: by a mark if it was asked for, or else in its list of files."""
    if huggingface_hub.try_to_load_from_cache(repo, _TOKENIZER_CONFIG, revision=snapshot.name) is not None:
        return False
    try:
        listed = huggingface_hub.get_cached_repo_tree(repo, revision=snapshot.name)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return True
    return any(file.path == _TOKENIZER_CONFIG for file in listed)


def _has_its_modules(folder: Path) -> bool:
    """Only a module that normalises can do without a config."""
    return all((folder / path / "config.json").exists() or "Normalize" in path for path in module_folders(folder))


def _is_module(entry: object) -> bool:
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
        return False
    return not Path(entry["path"]).is_absolute() and ".." not in Path(entry["path"]).parts
