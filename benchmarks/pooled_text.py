"""Writes every distinct text of WikiText-2's validation and test sets and of GLUE, for INLP to be fitted on.

python benchmarks/pooled_text.py OUT.txt
"""

import sys

from biasvec_jax import data
from biasvec_jax.data.datasets.tasks import GLUE
from biasvec_jax.storage import files


def main(out: str) -> None:
    files.check_output(out)
    texts = list(data.load_corpus("wikitext2").texts)
    for task in map(data.load_task, GLUE):
        for examples in (task.train, *task.tests.values()):
            for example in examples:
                texts += [example.text] if isinstance(example.text, str) else example.text
    files.write(out, "".join(f"{text}\n" for text in dict.fromkeys(texts)))


if __name__ == "__main__":
    main(sys.argv[1])
