"""Losses as modules. Each takes a `reduction`, and computes in at least float32."""
