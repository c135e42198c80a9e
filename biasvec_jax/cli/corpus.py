"""Write out the edited text that a baseline trains on."""

import dataclasses
from typing import Annotated, Literal

from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings.grid import ATTRIBUTE_WORDS_HELP
from biasvec_jax.storage import files


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    method: Annotated[Literal["cda", "rewrite", "remove"], "How the text is edited."]
    out: Annotated[str, "The file to write, with one text per line. --corpus and --fit_corpus can read it."]
    category: Annotated[str, "The category whose group words are edited."] = "gender"
    seed: Annotated[int, "Decides which group cda swaps in, where there are more than two."] = 0
    fit_corpus: Annotated[str, "The text to edit. It takes what `biasvec train --corpus` takes."] = "wikitext2"
    attribute_words: Annotated[str | None, ATTRIBUTE_WORDS_HELP] = None
    neutral_forms: Annotated[str | None, "For rewrite: a table with the columns word and neutral."] = None
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data, methods
    from biasvec_jax.data import words
    from biasvec_jax.data.formats import tables

    files.check_output(options.out, options.overwrite)
    out = files.real(options.out)
    if out.suffix.lower() in (*tables.TABLE_SUFFIXES, ".gz"):
        raise BiasVecError(f"{options.out} would be read as a table, but is plain text. End its name in .txt.")
    sources = data.Sources(options.data_dir)
    listed = data.load_group_words(options.attribute_words, sources)
    if options.category not in listed:
        raise unknown("category of group words", options.category, listed)
    original = data.load_corpus(options.fit_corpus, sources=sources)
    if options.method == "cda":
        corpus = methods.cda(original, listed[options.category], options.seed)
    elif options.method == "rewrite":
        corpus = methods.rewrite(original, listed[options.category], words.load_neutral_forms(options.neutral_forms))
    else:
        corpus = methods.remove(original, listed[options.category])
    files.write(options.out, "".join(text.replace("\n", " ") + "\n" for text in corpus.texts), options.overwrite)
    common.print_summary({"out": options.out, "texts_before": len(original), "texts": len(corpus)}, options.format)
