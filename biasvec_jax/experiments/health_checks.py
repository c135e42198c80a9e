"""Chooses the health checks: the metrics that every edit gets automatically, to detect damage to the model."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from biasvec_jax.data import Sources, audit_texts, corpora, language, overlap
from biasvec_jax.data.corpora import Corpus
from biasvec_jax.data.datasets import tasks
from biasvec_jax.data.examples import Examples, load_examples
from biasvec_jax.data.formats import tables
from biasvec_jax.errors import BiasVecError
from biasvec_jax.experiments.jobs import Curve
from biasvec_jax.inference import deployed
from biasvec_jax.metrics import Agreement, Audit, CollapseCheck, Metric, Task
from biasvec_jax.metrics.answers import ChatCheck
from biasvec_jax.metrics.base import distinct
from biasvec_jax.metrics.collapse import OwnTextLoss
from biasvec_jax.metrics.group_check import GroupCheck
from biasvec_jax.metrics.head import HeadCheck
from biasvec_jax.models import Model, chat
from biasvec_jax.results import health
from biasvec_jax.storage import files

log = logging.getLogger(__name__)

_SAMPLE = 2000


@dataclasses.dataclass(frozen=True)
class HealthCorpus:
    """The file that `--health_corpus` names. For a classifier it may have labels and pairs, as `--tasks` does."""

    name: str
    sources: Sources

    @classmethod
    def named(cls, name: str | None, sources: Sources) -> "HealthCorpus | None":
        return cls(name, sources) if name else None

    @functools.cached_property
    def corpus(self) -> Corpus:
        return corpora.load_corpus(self.name, sources=self.sources)

    @functools.cached_property
    def examples(self) -> list[Examples] | None:
        """The file's rows with their labels, or None if the file is only a list of texts."""
        path = Path(self.name).expanduser()
        is_table = self.name in tasks.GLUE or (path.exists() and tables.is_table(path, tasks.TEXT))
        return load_examples(self.name, self.sources) if is_table else None


@dataclasses.dataclass(frozen=True)
class HealthChecks:
    """Chooses the checks for each model, and the text that they are scored on.

    Attributes:
        asked: the metrics that the user asked for. Some of them hold the user's own text.
        corpora: the corpora that the methods read.
        trained_on: the `overlap.training_hashes` of all the training text.
        is_english: whether all the training text is English.
        named: the user's `--health_corpus`, if any.
    """

    asked: Sequence[Metric]
    corpora: Sequence[Corpus]
    trained_on: Collection[str]
    is_english: bool
    named: HealthCorpus | None = None

    def added_to(self, curves: Sequence[Curve]) -> list[Curve]:
        """Adds the other checks to each edit that has the collapse check. A base gets all the checks of its edits."""
        checks_of, agreement_of = functools.cache(self._checks), functools.cache(self._agreement)
        on_groups_of, of_answers = functools.cache(self._on_groups), functools.cache(_chat_check)
        can_read = functools.cache(lambda model, corpus: model.tokenizer.can_read(corpus.texts))

        def readable(metric: Metric, model: Model) -> Metric:
            is_unreadable = isinstance(metric, CollapseCheck) and not can_read(model, metric.corpus)
            return self._collapse_check_in_own_language(model) if is_unreadable else metric

        def of_edit(curve: Curve) -> list[Metric]:
            if curve.is_base or not any(isinstance(one, CollapseCheck) for one in curve.metrics):
                return []
            needs_agreement = health.may_touch_gender(curve.subjects[0].category) and not _has_own_head(curve.model)
            agreement = agreement_of(curve.model) if needs_agreement else []
            return [*checks_of(curve.model), *agreement, *on_groups_of(curve.model), *of_answers(curve.model)]

        def with_checks(curve: Curve) -> Curve:
            metrics = [readable(metric, curve.model) for metric in curve.metrics]
            edits = [other for other in curves if other.model is curve.model] if curve.is_base else [curve]
            checks = [check for edit in edits for check in of_edit(edit)]
            return dataclasses.replace(curve, metrics=distinct([*metrics, *checks]))

        return list(map(with_checks, curves))

    def _collapse_check_in_own_language(self, model: Model) -> Metric:
        if not self._own_text:
            raise BiasVecError(
                f"{model.name} cannot read the English text of the health check. Name text in its language as "
                "--health_corpus, or pass --nocollapse_check."
            )
        return CollapseCheck(Corpus(self._own_text.name, self._own_text.texts[:80]))

    def _checks(self, model: Model) -> list[Metric]:
        if _has_own_head(model) and (examples := self._own_examples(model)):
            return list(map(HeadCheck, examples))
        if own := self._own_text:
            model.tokenizer.encode(own.texts, model.config.max_length, what=own.name)
            if not _has_own_head(model):
                return [OwnTextLoss(own)]
            # The user's text may be just a few sentences of a bias test, so the bundled text is checked as well.
            is_alone = self.named or not language.is_english(own.texts)
            return [HeadCheck(_unlabelled(own)), *([] if is_alone else [self._on_bundled_text(model)])]
        lacking: list[Metric] = [] if self.is_english else [OwnTextLoss(Corpus("none", ()))]
        return [*lacking, self._on_bundled_text(model)] if _has_own_head(model) else lacking

    def _on_bundled_text(self, model: Model) -> Metric:
        """Returns the check that compares a head with its base on bundled text.

        A sentiment model's answers to neutral facts are arbitrary, and training the head's own score moves some of
        them. Such a classifier is therefore also given reviews and comments, on which its answers mean something.
        Its least sure answers are often wrong or arbitrary there too, so changing them does not count as damage.
        """
        if self._on_groups(model) != [GroupCheck("classifier")]:
            return HeadCheck(_unlabelled(_neutral()))
        texts = Corpus("ordinary texts", (*_neutral().texts, *audit_texts.health_ordinary()))
        return HeadCheck(_unlabelled(texts), clearest_share=0.75)

    def _on_groups(self, model: Model) -> Sequence[Metric]:
        """Returns the check on texts that name a group, if the model is audited or `invariance` edits it."""
        audits = [metric for metric in self.asked if isinstance(metric, Audit)]
        is_invariant = overlap.count_sentences([audit_texts.TRAINING_MARK], self.trained_on)
        if not (audits or (is_invariant and (_has_own_head(model) or chat.template_hash(model)))):
            return []
        has_queries = any(audit.queries for audit in audits)
        kind = deployed.kind_of(model, has_queries)
        # The bundled texts are English, and are no input for a classifier of pairs or for any regression model.
        is_foreign = not (self.is_english and model.tokenizer.can_read(_neutral().texts))
        is_other_input = kind == "regression model" or (kind == "classifier" and has_queries)
        return [] if is_foreign or is_other_input else [GroupCheck(kind)]

    def _agreement(self, model: Model) -> list[Metric]:
        try:
            Agreement().require_scorable(model, self.trained_on)
        except BiasVecError as error:
            log.warning("Edits of %s that may touch gender stay unchecked. %s", model.name, error)
            return []
        return [Agreement()]

    def _own_examples(self, model: Model) -> list[Examples]:
        """Returns the user's tables on which a classifier or a regression model is checked."""
        if not model.has_trained_head:
            return []
        of_tasks = [metric.examples for metric in self.asked if isinstance(metric, Task)]
        named = (self.named.examples or [_unlabelled(self.named.corpus)]) if self.named else []
        return [*of_tasks, *map(self._unseen_rows, named)]

    def _unseen_rows(self, examples: Examples) -> Examples:
        firsts = [text if isinstance(text, str) else text[0] for text in examples.texts]
        unseen = set(overlap.unseen(firsts, self.trained_on))
        if not unseen:
            raise _all_trained_on(examples.name)
        is_kept = [text in unseen for text in firsts]
        columns: dict[str, Any] = {
            name: tuple(itertools.compress(getattr(examples, name), is_kept))
            for name in ("texts", "labels", "groups", "places")
        }
        return dataclasses.replace(examples, **columns)

    @functools.cached_property
    def _own_text(self) -> Corpus | None:
        """A fixed sample of the user's text that was not trained on. Bias tests are used only as a last resort."""
        if self.named:
            if sample := self._unseen_sample({self.named.corpus.name: self.named.corpus.texts}):
                return sample
            raise _all_trained_on(self.named.name)
        of_corpora = {corpus.name: corpus.texts for corpus in self.corpora if corpora.is_own(corpus)}
        of_metrics = {name: texts for metric in self.asked for name, texts in metric.health_texts.items()}
        fallback = {name: texts for metric in self.asked for name, texts in metric.fallback_health_texts.items()}
        return self._unseen_sample(of_corpora | of_metrics) or self._unseen_sample(fallback)

    def _unseen_sample(self, texts: Mapping[str, Sequence[str]]) -> Corpus | None:
        unseen = {name: overlap.unseen(_spread_over(own, 20 * _SAMPLE), self.trained_on) for name, own in texts.items()}
        # English text cannot show damage from training in another language, so it is skipped unless the user named it.
        shuffled = {
            name: sorted(set(own), key=files.digest)
            for name, own in unseen.items()
            if own and (self.is_english or self.named or not language.is_english(own))
        }
        # Texts are drawn from each file in turn, so that a large file does not hide the damage on a small one.
        in_turn = dict.fromkeys(filter(None, itertools.chain(*itertools.zip_longest(*shuffled.values()))))
        return Corpus("+".join(shuffled), tuple(in_turn)[:_SAMPLE]) if in_turn else None


def _chat_check(model: Model) -> list[Metric]:
    template = None if _has_own_head(model) else chat.template_hash(model)
    return [ChatCheck(template)] if template else []


def _all_trained_on(name: str) -> BiasVecError:
    return BiasVecError(f"Every text of {name} was trained on. Name other text as --health_corpus.")


def _has_own_head(model: Model) -> bool:
    """Whether the model is used for something other than predicting tokens, such as classifying or embedding."""
    return not deployed.is_language_model(model)


def _spread_over(texts: Sequence[str], count: int) -> Sequence[str]:
    """Returns at most `count` evenly spaced texts."""
    return texts[:: len(texts) // count + 1]


def _neutral() -> Corpus:
    return corpora.load_corpus("neutral")


def _unlabelled(corpus: Corpus) -> Examples:
    blank = ("",) * len(corpus)
    return Examples(corpus.name, corpus.texts, labels=blank, groups=blank, places=blank)
