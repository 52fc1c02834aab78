"""Dynamic processes: ports, names, spawned jobs, and the communicators that span jobs."""
