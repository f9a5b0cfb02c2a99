"""The result of fitting a mixture, and the part of it that a classifier shares."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from expfam_jax.core.pytree import Pytree, transient
from expfam_jax.core.status import Reason, Status, get_status, get_status_names, has_estimate
from expfam_jax.data.formatting import DataFrameMixin, Table, to_long_format
from expfam_jax.data.types import DataLike
from expfam_jax.family import Distribution, Family
from expfam_jax.fitting.data_record import DataRecord
from expfam_jax.inference import messages
from expfam_jax.inference.criteria import CriteriaMixin, format_sample_size_note
from expfam_jax.inference.errors import StatusMixin
from expfam_jax.inference.tables import flatten_params
from expfam_jax.models.mixture import Mixture

_MESSAGES = {
    Reason.CONVERGED: "Converged, to the best of the maxima that the restarts found.",
    Reason.DEGENERATE: (
        "From every start, a component collapsed on a few points, lost all its weight or could not be "
        "fitted. Use fewer components, set shared, remove outliers, or give a conjugate prior. For "
        "components that are narrow and far from zero, use a named family, which has less rounding error."
    ),
    Reason.MAX_STEPS_REACHED: "EM had not converged after {steps} steps. "
    "Raise max_steps or use fewer components.",
}


class Termination(NamedTuple):
    """The fields of an `Estimate` that say how a fit ended. Each has the batch shape of the data sets."""

    reason: Any
    row: Any
    """The index of the first invalid observation, if `reason` is a validation error."""
    steps: Any

    @property
    def status(self) -> Any:
        """The `Status` of `reason`."""
        return get_status(self.reason)


class ComponentsMixin(StatusMixin):
    """The attributes of any result whose `distribution` is a mixture."""

    distribution: Mixture

    @property
    def components(self) -> Distribution:
        """The distribution of x given each of the k components or classes, with batch shape `(*batch, k)`."""
        return self.distribution.components

    @property
    def params(self) -> dict[str, Array]:
        """The parameters of `components` by name, in arrays that start with the axes `(*batch, k)`."""
        return self.components.params


class MixtureResult(Pytree, ComponentsMixin, CriteriaMixin, DataFrameMixin):
    """The result of `fit_mixture`, for one data set or a batch. `print` shows a table.

    The k components are sorted by the mean of their first statistic. After a failure, the estimates are NaN.

    Examples:
        >>> counts = [0, 1, 1, 2, 1, 0, 2, 19, 21, 20]
        >>> result = ef.fit_mixture(ef.named.Poisson(), counts, 2, key=jax.random.key(0))
        >>> print(result.weights.round(3), result.rank)
        [0.7 0.3] 3
    """

    distribution: Mixture
    """The fitted mixture."""
    loglik: Array
    """The total log likelihood, with h included and the prior excluded."""
    n: Array
    """The number of observations, or their total weight."""
    rank: Array
    """The number of free parameters, which includes k - 1 weights."""
    _estimate: Termination
    _data_record: DataRecord | None = transient()

    @property
    def family(self) -> Family:
        """The family of the components."""
        return self.components.family

    @property
    def weights(self) -> Array:
        """The probabilities of the components, of shape `(*batch, k)`."""
        return self.distribution.weights

    def responsibilities(self, x: DataLike) -> Array:
        """Return the posterior probability of each component for each row, weights_j p(x | eta_j) / p(x).

        Args:
            x: data sets of shape `(*batch, n, *event)`, or one of shape `(n, *event)` for the whole batch.

        Returns:
            An array of shape `(*batch, n, k)`, with NaN where p(x) = 0.

        Raises:
            ValueError: if the last axes of `x` are not the event shape of the support.

        Examples:
            >>> counts = [0, 1, 1, 2, 1, 0, 2, 19, 21, 20]
            >>> result = ef.fit_mixture(ef.named.Poisson(), counts, 2, key=jax.random.key(0))
            >>> print(result.responsibilities(6).round(2))
            [0.87 0.13]
        """
        support, batch_ndim = self.family.support, self.weights.ndim - 1
        if not batch_ndim:
            return self.distribution.responsibilities(x)
        rows = jnp.moveaxis(self.family._as_points(x), -1 - len(support.event_shape), 0)
        missing_ndim = batch_ndim + 1 + len(support.event_shape) - rows.ndim
        rows = rows.reshape(len(rows), *[1] * missing_ndim, *rows.shape[1:])
        return jnp.moveaxis(self.distribution.responsibilities(support.decode(rows)), 0, batch_ndim)

    @property
    def message(self) -> str:
        """The cause of the status, and a remedy. For a batch: the counts, and the first that are not OK."""
        reasons, rows, steps = map(np.asarray, self._estimate)

        def format_message(index: tuple[int, ...]) -> str:
            if (reason := reasons[index]) in _MESSAGES:
                text = _MESSAGES[reason].format(steps=steps[index])
            else:
                text = messages.format_data_error(self.family, reason, rows[index])
            return f"{Status(get_status(reason)).name}: {text}"

        return messages.append_search_note(
            messages.format_batch_message(reasons, format_message), self.family
        )

    def _build_table(self) -> Table:
        title = f"Mixture of {self.weights.shape[-1]} components of {self.family!r}"
        if self.weights.ndim > 1 or not has_estimate(self._estimate.reason):
            return Table(title, notes=[self.message])
        names, values = flatten_params({"weight": self.weights} | self.params, 1)
        notes = self._footer, format_sample_size_note(self.n, self.rank), self.message
        return Table(title, [f"component {j}" for j in range(len(values))], names, values.T, notes)

    def _build_columns(self) -> dict[str, Any]:
        names, values = flatten_params(self.params, self.weights.ndim, None)
        by_component = {"weight": self.weights} | dict(zip(names, np.moveaxis(values, -1, 0), strict=True))
        by_data_set = {"loglik": self.loglik, "status": get_status_names(self._estimate.status)}
        return to_long_format({"component": np.arange(self.weights.shape[-1])}, by_component, by_data_set)
