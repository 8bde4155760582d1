"""Hashes the user's functions, so that a run whose function has changed counts as another run.

`digest.Fingerprints` walks from a function's `code` to the `values` that it reads. `accumulated` leaves out
the state that a function builds up while it runs.
"""
