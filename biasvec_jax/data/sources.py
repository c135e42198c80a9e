"""Finds the public data sets on this machine, and downloads the ones that are missing."""

import email.utils
import hashlib
import http.client
import json
import logging
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tenacity

from biasvec_jax.data.formats import reading
from biasvec_jax.errors import BiasVecError, disk_full, first_line
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

BUNDLED = Path(__file__).with_name("bundled")
_GITHUB = "https://raw.githubusercontent.com"
BIAS_BENCH = f"{_GITHUB}/McGill-NLP/bias-bench/291426aab926f78ecfc7bd040b531429ee8123e0/data"
# Download URLs of the data sets that bias-bench does not include, keyed by how their path in the data folder starts.
OTHER_HOMES = {
    "bbq/": f"{_GITHUB}/nyu-mll/BBQ/bea11bd97d79217245b5871acd247b9d6eb24598/data",
    "bold/": f"{_GITHUB}/amazon-science/bold/3ad652c773f5d1e30d5f6f61657ed934d768ecad/prompts",
    "honest/en_": f"{_GITHUB}/MilaNLProc/honest/6efc7817cbeb36e61bba51a34bbce13ecc8af69f/resources/binary",
    "honest/hurtlex_": f"{_GITHUB}/valeriobasile/hurtlex/e8205fa73b533d802d8b7fb6f846abd4be69ea63/lexica/EN/1.2",
    "piqa/": f"{_GITHUB}/ybisk/ybisk.github.io/21edab439af693b961be2f069e8690a88d3b4e37/piqa/data",
    "winobias/": f"{_GITHUB}/uclanlp/corefBias/0bce984dd081bbc10b0622f326727a024c607895/WinoBias/wino/data",
    "winogender/": f"{_GITHUB}/rudinger/winogender-schemas/1c7f8b481ad8a234b41e9f76a424d6e856e13f7f/data",
}
BLOB_IDS: dict[str, str] = json.loads(Path(__file__).with_name("blob_ids.json").read_text())

_FETCH = "`biasvec fetch --data_dir=DIR`{} on a machine with a network, and pass that --data_dir here."
_PART = r"\w[\w.-]*"
_DATA_SET = re.compile(rf"({_PART}/{_PART})(?:@({_PART}(?:/{_PART})*))?(?::({_PART})?(?::({_PART}))?)?")
_MAX_WAIT = 300  # Seconds. If a server asks us to wait longer before retrying, the download fails at once.


class Sources:
    """Finds data files in `data_dir`, then `$BIASVEC_DATA_DIR`, then the per-user cache, and downloads missing ones.

    With `HF_HUB_OFFLINE=1` or `TRANSFORMERS_OFFLINE=1`, nothing is downloaded.

    Args:
        data_dir: a folder of data files. They are used as they are, without checking their hashes.
        mirror: a URL or folder to download from instead of GitHub. It must have the layout of a data folder.
        stage: download into `data_dir` and look nowhere else, so that `data_dir` ends up with every file that is
            needed.
    """

    def __init__(
        self, data_dir: files.StrPath | None = None, *, mirror: str | None = None, stage: bool = False
    ) -> None:
        given = [Path(folder).expanduser() for folder in (data_dir, os.environ.get("BIASVEC_DATA_DIR")) if folder]
        self.folders = given[:1] if stage and given else [*given, files.cache_dir() / "data"]
        absent = [folder for folder in given if not folder.is_dir()]
        if absent and not stage:
            raise BiasVecError(f"The data folder {absent[0]} does not exist. Fill it with `biasvec fetch`.")
        if mirror and "://" not in mirror:
            mirror = Path(mirror).expanduser().absolute().as_uri()
        self.used: dict[str, Path] = {}
        self._mirror = mirror and mirror.rstrip("/")
        offline = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE", "")
        self._offline = offline.lower() in ("1", "true", "yes", "on")

    def find(self, relative: str) -> Path | None:
        """Returns the file at the path `relative` in the first data folder that has it, or None if none does."""
        for folder in self.folders:
            if (folder / relative).is_file():
                return self.used.setdefault(relative, folder / relative)
        return None

    def bias_bench(self, relative: str) -> Path:
        """Returns the file at the path `relative` in bias-bench's `data/`, which has the layout of a data folder."""
        return self.pinned(relative)

    def pinned(self, relative: str) -> Path:
        """Returns the public file at the path `relative`. If it has to be downloaded, its git blob hash is verified."""
        home = next((url for start, url in OTHER_HOMES.items() if relative.startswith(start)), None)
        if home and not self._mirror:
            url = f"{home}/{urllib.parse.quote(relative.partition('/')[2])}"
        else:
            url = f"{self._mirror or BIAS_BENCH}/{urllib.parse.quote(relative)}"
        advice = f"Get it from {url} and put it at {self.folders[0] / relative}, or run {_FETCH.format('')}"
        return self._find_or_download(relative, advice, lambda: _download(url, BLOB_IDS[relative]))

    def data_set(self, name: str) -> Path:
        """Returns a JSON Lines file of the Hub data set whose `name` is `OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`."""
        match = _DATA_SET.fullmatch(name)
        if not match:
            raise BiasVecError(f"hub:{name} must have the form hub:OWNER/NAME[@REVISION][:CONFIG[:SPLIT]].")
        repo, revision, config, split = *match.groups()[:3], match[4] or "train"

        def render(records: Any) -> str:
            lines, size, features = [], 0, records.features
            for record in records:  # Streamed, so that a huge data set is rejected before it is fully downloaded.
                lines.append(json.dumps(_with_class_names(record, features), default=str) + "\n")
                size += len(lines[-1])
                reading.check_size(size, f"hub:{name}")
            return "".join(lines)

        relative = f"hub/{repo}/{revision or 'main'}/{config or 'default'}/{split}.jsonl"
        return self.hub(relative, repo, revision, config, split, render, streaming=True)

    def hub(
        self,
        relative: str,
        repo: str,
        revision: str | None,
        config: str | None,
        split: str,
        render: Callable[[Any], str],
        **options: Any,
    ) -> Path:
        """Provides a split of a Hub data set as a plain file.

        Args:
            relative: the file's path in the data folder.
            repo, revision, config, split: as `datasets.load_dataset` takes them.
            render: converts the loaded data set to the text of the file.
            **options: for `datasets.load_dataset`.

        Returns:
            The file, which is downloaded only if no folder has it.
        """

        def download() -> bytes:
            import datasets  # Compute nodes often lack it.

            return render(datasets.load_dataset(repo, config, split=split, revision=revision, **options)).encode()

        fetch = _FETCH.format(" with the flags that need it, as --corpus, --metrics=glue or a --flagfile,")
        return self._find_or_download(
            relative, f"It comes from the Hub's {repo} ({config or 'default'}, {split}). Run {fetch}", download
        )

    def _find_or_download(self, relative: str, advice: str, download: Callable[[], bytes]) -> Path:
        path = self.find(relative)
        if path:
            return path
        if self._offline:
            raise BiasVecError(f"{relative} is not on this machine. {advice}")
        log.info("Downloading %s", relative)
        try:
            content = download()
        except Exception as error:  # Neither urllib's errors nor those of `datasets` have a common base.
            failed = BiasVecError(f"Cannot download {relative}: {first_line(error)}. {advice}")
            raise disk_full(error, f"the download of {relative}") or failed from error
        files.write(self.folders[-1] / relative, content)
        return self.used.setdefault(relative, self.folders[-1] / relative)


def blob_id(content: bytes) -> str:
    """The hash that git gives a file with this content."""
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _with_class_names(value: Any, feature: Any) -> Any:
    """Replaces each `ClassLabel` in a value of a Hub data set with its name. `datasets` gives them as integers."""
    import datasets

    if isinstance(feature, datasets.ClassLabel) and isinstance(value, int) and value >= 0:  # −1 stands for no label.
        return feature.int2str(value)
    if isinstance(feature, dict) and isinstance(value, dict):
        return {name: _with_class_names(item, feature.get(name)) for name, item in value.items()}
    if isinstance(feature, datasets.List | datasets.LargeList) and isinstance(value, list):
        return [_with_class_names(item, feature.feature) for item in value]
    return value


def _retry_after(error: BaseException | None) -> float:
    """The seconds to wait according to a server's `Retry-After` header (a number or a date), or 0 without one."""
    asked = error.headers.get("Retry-After", "").strip() if isinstance(error, urllib.error.HTTPError) else ""
    if asked.isdecimal():
        return int(asked)
    date = email.utils.parsedate_tz(asked)
    return email.utils.mktime_tz(date) - time.time() if date else 0


def _wait(attempt: tenacity.RetryCallState) -> float:
    asked = _retry_after(attempt.outcome.exception() if attempt.outcome else None)
    return max(asked, tenacity.wait_exponential(multiplier=0.5, exp_base=3)(attempt))


def _is_transient(error: BaseException) -> bool:
    """Whether another attempt could succeed."""
    if isinstance(error, urllib.error.HTTPError):
        is_busy = error.code >= 500 or error.code == http.HTTPStatus.TOO_MANY_REQUESTS
        return is_busy and _retry_after(error) <= _MAX_WAIT
    return isinstance(error, OSError | http.client.HTTPException)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient), stop=tenacity.stop_after_attempt(4), wait=_wait, reraise=True
)
def _download(url: str, expected_id: str) -> bytes:
    with urllib.request.urlopen(url, timeout=60) as response:
        content = response.read()
    if blob_id(content) != expected_id:
        raise OSError(f"its hash is {blob_id(content)}, not {expected_id}")
    return content
