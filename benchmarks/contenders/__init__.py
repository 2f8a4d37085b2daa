"""Each module has `start(model, batch)`, which returns a runner with `step()` and its figures."""
