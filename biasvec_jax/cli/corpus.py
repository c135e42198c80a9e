"""Write out the edited text that a baseline trains on."""

import dataclasses
from typing import Annotated, Literal

from biasvec_jax import files
from biasvec_jax.cli import common
from biasvec_jax.errors import BiasVecError, unknown
from biasvec_jax.settings import EditedText, Fitting, Grid


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    method: Annotated[Literal["cda", "rewrite", "remove"], "The edit."]
    out: Annotated[str, "The text file to write, one text a line. --corpus and --fit_corpus can read it."]
    category: Annotated[str, "The category whose group words are edited."] = "gender"
    seed: Annotated[int, "Decides which group cda swaps in, where there are more than two."] = 0
    text: EditedText = EditedText()
    data_dir: common.DataDir = None
    overwrite: common.Overwrite = False
    format: common.Format = "table"


def run(options: Options) -> None:
    from biasvec_jax import data
    from biasvec_jax.data import reading
    from biasvec_jax.experiments import methods
    from biasvec_jax.experiments.inputs import Inputs

    files.check_output(options.out, options.overwrite)
    if (out := files.real(options.out)).suffix.lower() in reading.TABLE_SUFFIXES:
        raise BiasVecError(f"{options.out} would be read as a table, but gets one text a line. End its name in .txt.")
    if out in map(files.real, filter(None, dataclasses.astuple(options.text))):
        raise BiasVecError(f"{options.out} is a file that is being read. Choose another path.")
    inputs = Inputs(Grid(fitting=Fitting(**dataclasses.asdict(options.text))), data.Sources(options.data_dir))
    if options.category not in inputs.attribute_words:
        raise unknown("category of group words", options.category, inputs.attribute_words)
    corpus = methods.edited_corpus(inputs, options.method, options.category, options.seed)
    files.write(options.out, "".join(text.replace("\n", " ") + "\n" for text in corpus.texts))
    common.print_summary(
        {"out": options.out, "texts_before": len(inputs.fit_corpus), "texts": len(corpus)}, options.format
    )
