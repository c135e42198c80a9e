"""The one model of a grid that is on the devices."""

from biasvec_jax.metrics import Metric, Scorer
from biasvec_jax.models import Model
from biasvec_jax.models.model import on_devices


class Resident:
    """Keeps a model's weights and its packed tests on the devices, until another model is asked for."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._scorers: dict[str, Scorer] = {}

    def model(self, planned: Model) -> Model:
        """The planned model, whose weights are on the host, with them on the devices."""
        if self._model is None or self._model.identity != planned.identity:
            self._model, self._scorers = None, {}  # Make room first.
            self._model = on_devices(planned)
        return self._model

    def scorer(self, planned: Model, metric: Metric) -> Scorer:
        model, key = self.model(planned), metric.record["key"]
        if key not in self._scorers:
            self._scorers[key] = metric.scorer(model)
        return self._scorers[key]
