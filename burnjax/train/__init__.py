"""The Learner, and the losses that it takes."""

from burnjax.train.learner import DivergenceError, Learner, Result
from burnjax.train.losses import Output, classification, language_modelling, regression

__all__ = [
    "DivergenceError",
    "Learner",
    "Output",
    "Result",
    "classification",
    "language_modelling",
    "regression",
]
