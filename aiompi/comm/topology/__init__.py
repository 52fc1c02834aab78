"""Cartesian, graph and distributed-graph topologies."""
