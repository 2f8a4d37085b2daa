"""Runs from a config file: what the `burnjax` command does, from Python."""

from burnjax.run.predictor import Predictor, load
from burnjax.run.training import train

__all__ = ["Predictor", "load", "train"]
