"""Many ranks in one process, on the real core, with virtual time and a seed.

`entry.simulate` starts a `run.Run`, which puts a `member.Member` for each rank on one `loop`.
The `scheduler` decides who runs next and what time it is, and the `network` when a frame of the
in-memory `transport` arrives. Every choice comes from the run's one random generator.
"""
