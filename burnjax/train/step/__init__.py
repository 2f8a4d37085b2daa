"""The training step: its state, its pure functions, and their compilation for the devices."""
