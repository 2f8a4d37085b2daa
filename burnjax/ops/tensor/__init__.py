"""The general ops on arrays."""
