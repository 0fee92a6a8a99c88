"""The report's figures, each as a function of any ArviZ result that returns a matplotlib Figure.

``var_names`` takes variables, or elements such as ``"beta[age]"``. A figure has at most 12 panels.
"""

from validation.plots.chains import acceptance, autocorrelation, geweke, rank, trace
from validation.plots.densities import against_exact, density
from validation.plots.intervals import forest, odds_ratios, predicted_rates
from validation.plots.model_checks import pairs

__all__ = [
    "acceptance",
    "against_exact",
    "autocorrelation",
    "density",
    "forest",
    "geweke",
    "odds_ratios",
    "pairs",
    "predicted_rates",
    "rank",
    "trace",
]
