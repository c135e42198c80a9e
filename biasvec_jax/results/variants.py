"""Labels the results in a store that differ in a setting, such as `epochs=2`, so that they are never pooled."""

import collections
import dataclasses
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from biasvec_jax.results.cells import Subject
from biasvec_jax.results.records import MetricRecord
from biasvec_jax.settings import identity
from biasvec_jax.storage import files
from biasvec_jax.storage.files import Json

Item = TypeVar("Item", bound=Hashable)

# A score in reduced precision, or of a SLERP merge, is labelled even if the store has no other variant.
_ALWAYS_NAMED = {"scoring_precision", "merge"}
FITS = "fits"  # Labels an edit by its training runs, if the store has other runs with the same settings.


class Variants:
    """Finds the settings in which any two subjects, or any two metrics, differ.

    Some settings, such as `lora_rank`, are recorded only if they are not at their default. If one subject or metric
    records such a setting, those of its *peers* that lack the setting get the value from `identity.implied`:

    - A metric's peers are the metrics with the same name.
    - For a method's own settings, a subject's peers are the subjects of the same method.
    - For shared settings, a subject's peers have the same always-recorded settings, as a vector and its controls do.

    Args:
        own_settings: the names of the settings that belong to only one method.
        swept: the settings that appear in a variant even if they have only one value.
        launched_together: the subjects of each launch. Methods in one launch may have different training recipes, and
            such a difference does not make a variant.
    """

    def __init__(
        self,
        subjects: Sequence[Subject],
        metrics: Sequence[MetricRecord],
        own_settings: Collection[str],
        swept: Collection[str],
        launched_together: Sequence[Sequence[Subject]] = (),
    ) -> None:
        self._named_by_peers: dict[Hashable, dict[str, None]] = collections.defaultdict(dict)
        for subject in subjects:
            for name in subject.settings:
                peers = ("method", subject.method) if name in own_settings else _always_recorded(subject)
                self._named_by_peers[peers][name] = None
        for metric in metrics:
            self._named_by_peers["metric", metric.name] |= dict.fromkeys(metric.settings)

        of_edits = {subject.without_lambda.key: subject for subject in subjects}.values()
        self._refitted = _repeated(_place(subject) for subject in of_edits)

        of_metrics = {
            (name, as_text(value)) for metric in metrics for name, value in self.metric_settings(metric).items()
        }
        self._varied = self._varied_among(of_edits, launched_together) | _repeated(name for name, _ in of_metrics)
        self._varied |= {*_ALWAYS_NAMED, *swept, FITS}

        givers = {(metric.name, statistic.name) for metric in metrics for statistic in metric.statistics}
        shared = _repeated(statistic for _, statistic in givers)
        self._sharing_a_statistic = {metric for metric, statistic in givers if statistic in shared}

        uses = {(_kind(metric), test, data) for metric in metrics for test, data in metric.data.items()}
        reused = _repeated((kind, test) for kind, test, _ in uses)
        self._ambiguous_data = {(kind, data) for kind, test, data in uses if (kind, test) in reused}

    def subject_settings(self, subject: Subject) -> Json:
        """Returns a subject's settings, with implied values for the settings that only its peers record."""
        settings = self._completed(subject.settings, _always_recorded(subject), ("method", subject.method))
        is_refitted = self._refitted and _place(subject) in self._refitted
        return settings | {FITS: files.digest(subject.fits)[:6]} if is_refitted else settings

    def metric_settings(self, metric: MetricRecord) -> Json:
        """Returns a metric's settings and labels, with implied values for the settings that only its peers record."""
        return self._completed(metric.settings, ("metric", metric.name)) | metric.labels

    def of_subject(self, subject: Subject) -> Json:
        """Returns a subject's values of the settings that vary."""
        return self._only_varied(self.subject_settings(subject))

    def of_test(self, metric: MetricRecord, test: str) -> Json:
        """Returns a metric's values of the settings that vary, for one test.

        It adds `from`, the metric's name, if another metric has a statistic with the same name. It adds `data`, a hash,
        if the test's name has been used for different data.
        """
        varied = self._only_varied(self.metric_settings(metric))
        if metric.name in self._sharing_a_statistic:
            varied["from"] = metric.name
        data = metric.data.get(test) or next(iter(metric.data.values()), "")  # A task's groups share its data.
        if (_kind(metric), data) in self._ambiguous_data:
            varied["data"] = data[:6]
        return varied

    def _varied_among(self, subjects: Iterable[Subject], launches: Sequence[Sequence[Subject]]) -> set[str]:
        """Returns the names of the settings that vary.

        A setting varies if it has two values for the same method and category, or if no single launch has all its
        values.
        """

        def assignments(some: Iterable[Subject]) -> set[tuple[str, str, Hashable]]:
            return {
                (name, as_text(value), (subject.method, subject.category))
                for subject in some
                for name, value in self.subject_settings(subject).items()
            }

        def values_of(found: set[tuple[str, str, Hashable]]) -> collections.Counter[str]:
            return collections.Counter(name for name, _ in {(name, value) for name, value, _ in found})

        everywhere = assignments(subjects)
        in_launches = [values_of(assignments(launch)) for launch in launches]
        apart = {
            name
            for name, count in values_of(everywhere).items()
            if count > max([1, *(found[name] for found in in_launches)])
        }
        return apart | {name for name, _ in _repeated((name, owner) for name, _, owner in everywhere)}

    def _completed(self, settings: Json, *peers: Hashable) -> Json:
        absent = [name for group in peers for name in self._named_by_peers.get(group, ()) if name not in settings]
        return settings | {name: identity.implied(name) for name in absent}

    def _only_varied(self, settings: Mapping[str, object]) -> Json:
        return {name: value for name, value in settings.items() if name in self._varied}


def as_text(value: object) -> str:
    """Formats a setting's value as it would be written in a flag."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def _kind(metric: MetricRecord) -> Hashable:
    """Returns a metric's name and labels. If these differ, no hash is needed to tell two metrics' data apart."""
    return metric.name, *metric.labels.items()


def _place(subject: Subject) -> str:
    """Returns a key for an edit's settings, which ignores its λ and its fits."""
    return dataclasses.replace(subject, lam=None, fits=()).key


def _always_recorded(subject: Subject) -> Hashable:
    return identity.ALWAYS_RECORDED.intersection(subject.settings)


def _repeated(items: Iterable[Item]) -> set[Item]:
    return {item for item, count in collections.Counter(items).items() if count > 1}
