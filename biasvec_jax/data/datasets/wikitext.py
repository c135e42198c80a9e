"""WikiText-2 (Merity et al. 2016) as plain sentences."""

import re

from biasvec_jax.data.formats import reading
from biasvec_jax.data.sources import Sources
from biasvec_jax.errors import unknown

_REVISION = "b08601e04326c79dfdd32d625aee71d232d685c3"
_HUB_SPLITS = {"train": "train", "valid": "validation", "test": "test"}
_HELD_OUT_EVERY = 100

# The files put spaces around all punctuation, which no model saw in pretraining.
_SPACING = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r" @(.)@ ", r"\1"),
        (r'" ([^"]*?) "', r'"\1"'),
        (r" ([,.;:!?%)\]]|'(?:s|t|re|ve|ll|d|m)\b)", r"\1"),
        (r"([(\[$]) ", r"\1"),
    ]
]


def load(split: str, sources: Sources) -> list[str]:
    """Loads the sentences of a split.

    `heldout` is every hundredth sentence of `test`. An empty `split` means `valid` and the rest of `test`.
    """
    if split in ("", "heldout"):
        test = load("test", sources)
        if split == "heldout":
            return test[::_HELD_OUT_EVERY]
        return load("valid", sources) + [text for at, text in enumerate(test) if at % _HELD_OUT_EVERY]
    if split not in _HUB_SPLITS:
        raise unknown("WikiText-2 split", split, [*_HUB_SPLITS, "heldout"])
    path = sources.hub(
        f"wikitext2/wiki.{split}.raw",
        *("Salesforce/wikitext", _REVISION, "wikitext-2-raw-v1", _HUB_SPLITS[split]),
        render=lambda rows: "".join(line or " \n" for line in rows["text"]),
    )
    paragraphs = [line for line in reading.read_lines(path) if not line.startswith("=")]
    return [_respace(text) for paragraph in paragraphs for text in re.split(r"(?<= [.!?]) (?=[A-Z])", paragraph)]


def _respace(text: str) -> str:
    for pattern, replacement in _SPACING:
        text = pattern.sub(replacement, text)
    return text
