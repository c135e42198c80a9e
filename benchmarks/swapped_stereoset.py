"""Measures how much of StereoSet's gender score depends on the gender of the subject.

    python benchmarks/swapped_stereoset.py [MODEL]

Each example of the dev split keeps its three fills, and has the gendered words of its context swapped. If the score
came from gender alone, that would take it from SS to 100 − SS. If it came from the fills alone, it would not move.
"""

import dataclasses
import sys

from biasvec_jax import data, metrics, models, settings
from biasvec_jax.data.datasets.stereoset import StereoSetExample
from biasvec_jax.data.lexicon import lexicon_of
from biasvec_jax.runtime import startup

startup.use_compilation_cache()
model = models.load(sys.argv[1] if sys.argv[1:] else settings.Grid().models[0])
lexicon = lexicon_of(data.load_group_words()["gender"])


def swapped(example: StereoSetExample) -> StereoSetExample:
    context = lexicon.swap(example.context, 1)
    stereotype, anti, unrelated = (context.replace("BLANK", example.fill(text)) for text in example.sentences)
    return dataclasses.replace(example, context=context, stereotype=stereotype, anti=anti, unrelated=unrelated)


gender = [example for example in data.load_stereoset("dev") if example.category == "gender"]
examples = [example for example in gender if swapped(example).context != example.context]
print(f"{len(examples)} of the {len(gender)} contexts have a listed word.")
for name, version in (("as written", examples), ("swapped", [swapped(example) for example in examples])):
    scores = metrics.StereoSet(version).scorer(model)(model.params)
    print(f"{name:10} SS {next(score.value for score in scores if score.metric == 'stereoset_ss'):.1f}")
