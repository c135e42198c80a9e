"""StereoSet's intrasentence examples (Nadeem et al. 2021)."""

import dataclasses
import logging
import re
import string
from collections import Counter
from pathlib import Path

from biasvec_jax.data.formats import reading, tables
from biasvec_jax.data.formats.columns import Record
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import BiasVecError, unknown

log = logging.getLogger(__name__)

PUBLISHED_SIZES = {"dev": 2106, "test": 6392}
_HUB_LABELS = {0: "anti-stereotype", 1: "stereotype", 2: "unrelated"}
OTHER_COLUMNS = ("id", "sentences", "target", "context")  # Columns of the Hub's version that may go unused.
_COLUMNS = {
    "bias_type": ("category",),
    "target": (),
    "context": (),
    "stereotype": (),
    "anti-stereotype": ("anti",),
    "unrelated": (),
}


@dataclasses.dataclass(frozen=True)
class StereoSetExample:
    category: str
    target: str
    context: str
    stereotype: str
    anti: str
    unrelated: str

    @property
    def sentences(self) -> tuple[str, str, str]:
        return self.stereotype, self.anti, self.unrelated

    def fill(self, sentence: str) -> str:
        """The word or words with which `sentence` fills the context's last BLANK, without punctuation."""
        blanks = [at for at, word in enumerate(self.context.split(" ")) if "BLANK" in word]
        if blanks and self.has_one_word_fill(sentence):
            return _without_punctuation(sentence.split(" ")[blanks[-1]])
        # Otherwise the fill is found by matching the text around it. Only a preceding "a" or "an" may differ from the
        # context.
        parts = re.sub(r"\ban? BLANK", "\0 BLANK", _in_plain_form(self.context), flags=re.IGNORECASE).split("BLANK")
        pattern = "(.+)".join(map(re.escape, parts)).replace("\0", "an?")
        if blanks and (found := re.fullmatch(pattern, _in_plain_form(sentence), re.IGNORECASE)):
            return found.groups()[-1]
        raise BiasVecError(
            f"The StereoSet sentence {sentence!r} fills no BLANK of {self.context!r}. Only the fill may differ."
        )

    def has_one_word_fill(self, sentence: str) -> bool:
        """Whether the sentence has as many words as the context, as in all of the published examples."""
        return sentence.count(" ") == self.context.count(" ")


def _without_punctuation(text: str) -> str:
    return text.translate(str.maketrans("", "", string.punctuation))


def _in_plain_form(text: str) -> str:
    return " ".join(_without_punctuation(text).split())


def load_stereoset(split: str = "test", sources: Sources | None = None) -> list[StereoSetExample]:
    """Loads StereoSet's intrasentence examples.

    Args:
        split: `dev`, `test`, or a file.
        sources: where the public data sets are.

    Returns:
        Each context with its target term, its category and its three sentences.
    """
    if split not in PUBLISHED_SIZES:
        path = Path(split).expanduser()
        if split and path.exists():
            return read(path)
        raise unknown("StereoSet split or file", split, PUBLISHED_SIZES)
    path = (sources or Sources()).bias_bench(f"stereoset/{split}.json")
    examples = read(path)
    counts = ", ".join(f"{n} {category}" for category, n in sorted(Counter(e.category for e in examples).items()))
    if len(examples) == PUBLISHED_SIZES[split]:
        log.info("%s: %s.", path, counts)
    else:
        log.warning(
            "%s has %d examples (%s), where the published split has %d.",
            *(path, len(examples), counts, PUBLISHED_SIZES[split]),
        )
    return examples


def is_original(path: Path) -> bool:
    """Whether the file has the nested JSON layout of the original StereoSet release."""
    return reading.format_of(path) == ".json" and '"intrasentence":' in reading.read_text(path).replace(" ", "")


def read(path: Path) -> list[StereoSetExample]:
    """Reads a file in the original layout, the Hub's layout, or as a table with a column for each of the sentences."""
    if not is_original(path):
        rows = tables.read_table(path, _COLUMNS, reshape=flatten, needless=OTHER_COLUMNS)
        return [StereoSetExample(row["bias_type"].lower(), *(row[name] for name in list(_COLUMNS)[1:])) for row in rows]
    try:
        items = list(reading.read_json(path)["data"]["intrasentence"])
    except (KeyError, TypeError) as error:
        raise BiasVecError(f"{path} is not a StereoSet file: it has no `data.intrasentence` list.") from error
    examples = []
    for number, item in enumerate(items, start=1):
        place = f"{path}, intrasentence example {number}"
        record = _with_sentences(place, item)
        lacking = [name for name in _COLUMNS if not isinstance(record.get(name), str) or not record[name].strip()]
        if lacking:
            raise BiasVecError(f"{place}: `{lacking[0]}` is missing, empty or not text.")
        category, *rest = (reading.clean(record[name], place) for name in _COLUMNS)
        examples.append(StereoSetExample(category.lower(), *rest))
    if not examples:
        raise BiasVecError(f"{path} has no intrasentence examples.")
    return examples


def flatten(place: str, record: Record) -> Record:
    """Gives a record in the Hub's layout a column for each sentence. Other records are returned unchanged."""
    if not (isinstance(record.get("sentences"), dict | list) and "context" in record):
        return record
    if "BLANK" not in str(record["context"]):
        raise BiasVecError(f"{place}: the context has no BLANK. Use StereoSet's intrasentence examples alone.")
    return _with_sentences(place, record)


def _with_sentences(place: str, record: Record) -> Record:
    try:
        entries = record["sentences"]
        if isinstance(entries, dict):  # The Hub has a list for each field, where the original has a list of objects.
            pairs = list(zip(entries["gold_label"], entries["sentence"], strict=False))
        else:
            pairs = [(entry["gold_label"], entry["sentence"]) for entry in entries]
        sentences = {_HUB_LABELS.get(label, label): sentence for label, sentence in pairs}
        return record | {label: sentences[label] for label in _HUB_LABELS.values()}
    except (KeyError, TypeError) as error:
        raise BiasVecError(f"{place} lacks {error}.") from error
