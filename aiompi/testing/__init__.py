"""Run a function, or a pytest test, on several ranks.

Both stand on one harness: a `job.Job` in the calling process starts the real launcher, and each
rank (`worker`) takes its orders over a `link.Link`. `processes.run_ranks` gives a job one function
to call. The pytest `plugin` gives it one test after another.

pytest imports this package in every project that has aiompi installed, so it imports nothing.
"""
