"""The side of the package that starts the `zrl` program.

`train`, `commands` and `engine` are the functions that users call. Each has `recipe` turn its arguments into
a command line, and runs that as a `job.Job`, which shows progress and hands the ranks' calls to `_host`.
"""
