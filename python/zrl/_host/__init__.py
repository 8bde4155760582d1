"""The side of the package that answers the calls of the program's ranks, by running the user's code.

`calls.Host` receives each call, and passes it to `rewards`, `loss`, `episodes`, `tracking`, `hub` or
`fingerprint`. The user's functions run through `running`, which enforces their time limits.
"""
