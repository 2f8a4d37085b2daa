"""The Learner, its step, and the losses that it takes."""

from burnjax.train.callbacks import Callback, Progress
from burnjax.train.display.tensorboard import TensorBoard
from burnjax.train.divergence import DivergenceError
from burnjax.train.learner import Learner, Result
from burnjax.train.losses import classification, language_modelling, regression
from burnjax.train.output import Output
from burnjax.train.signals import Interrupted
from burnjax.train.step.objective import Update
from burnjax.train.step.pure import Step
from burnjax.train.step.state import StepReport, TrainState

__all__ = [
    "Callback",
    "DivergenceError",
    "Interrupted",
    "Learner",
    "Output",
    "Progress",
    "Result",
    "Step",
    "StepReport",
    "TensorBoard",
    "TrainState",
    "Update",
    "classification",
    "language_modelling",
    "regression",
]
