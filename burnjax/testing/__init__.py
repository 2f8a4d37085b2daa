"""Checks for people who write their own backend or backward rule."""

from burnjax.testing.gradients import check_gradients
from burnjax.testing.suite import test_all

__all__ = ["check_gradients", "test_all"]
