"""Fault tolerance: revoking a communicator, agreement among surviving ranks, and checkpoints."""
