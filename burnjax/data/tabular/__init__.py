"""Tables as training data.

`reading` turns a file into a `Table` of Arrow columns, `inference` and `targets` decide what they
are, and an `Encoder`, fitted on the training rows, turns any such table into a dataset.
"""
