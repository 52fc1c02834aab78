"""The simulator: many ranks in one process, on the real core, with virtual time and a seed.

`entry.simulate` starts a `job.Simulation`, which runs a `rank.SimulatedRank` for each rank on one
`loop`. The `scheduler` decides which rank runs next and what time it is. The `network` decides when
a frame of the in-memory `transport` arrives. Every choice comes from one random generator.
"""
