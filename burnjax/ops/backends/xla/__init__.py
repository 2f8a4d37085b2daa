"""The default backend: a table of algorithms, and the dispatcher that reads it."""
