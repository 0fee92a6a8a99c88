"""The functions of parameters and data that the sampler tests look at."""

from collections.abc import Callable, Mapping

import numpy as np

from .testbed import Testbed, Values, label_elements

UserQuantities = Mapping[str, Callable[[Values], float | np.ndarray]]

_MAX_RESIDUALS = 10  # each costs an evaluation of the density
_DIFFERENCE_STEP = 1e-4


class Quantities:
    """Each parameter, its residual, the model's log densities, and any that the user adds."""

    def __init__(self, testbed: Testbed, extra: UserQuantities | None) -> None:
        self.testbed, self._extra = testbed, dict(extra or {})
        row = testbed.draw(np.random.default_rng(0), 1)
        if taken := self._extra.keys() & testbed.quantities(row).keys():
            raise ValueError(
                f"These names in quantities are already in use: {', '.join(sorted(taken))}."
            )
        example = self._evaluate(row)
        self.names = [
            label for name in example for label in label_elements(name, example[name].shape[1:])
        ]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Replace the last axis of `rows` by the quantities."""
        flat = rows.reshape(-1, rows.shape[-1])
        columns = [array.reshape(len(flat), -1) for array in self._evaluate(flat).values()]
        # Any fixed function of a row is a valid quantity, so NaN may stand in as zero.
        return np.nan_to_num(np.hstack(columns, dtype=float)).reshape(*rows.shape[:-1], -1)

    def _evaluate(self, rows: np.ndarray) -> Values:
        results = self.testbed.quantities(rows) | self._compute_residuals(rows)
        values = self.testbed.constrain(rows) if self._extra else {}
        for name, function in self._extra.items():
            draws = ({key: value[i] for key, value in values.items()} for i in range(len(rows)))
            results[name] = np.array([function(draw) for draw in draws], float)
        return results

    def _compute_residuals(self, rows: np.ndarray) -> Values:
        """Return minus the log density's slope in each coordinate, by a finite difference.

        Near a mode that is (x - mode) / variance. Unlike x, it hardly varies from one data set to
        the next, so it shows a fault that is small beside the width of the prior.
        """
        results, density = {}, self.testbed.log_density(rows)
        for column in self.testbed.real[:_MAX_RESIDUALS]:
            perturbed = rows.copy()
            perturbed[:, column] += _DIFFERENCE_STEP
            with np.errstate(all="ignore"):
                slope = (self.testbed.log_density(perturbed) - density) / _DIFFERENCE_STEP
            results[f"residual of {self.testbed.coordinates[column]}"] = -slope
        return results
