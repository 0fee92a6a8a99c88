"""The target: a PyMC model as a log density of one flat, unconstrained vector."""

from custom_steps.target import inspection
from custom_steps.target.coordinates import Variable
from custom_steps.target.target import Target

__all__ = ["Target", "Variable", "inspection"]
