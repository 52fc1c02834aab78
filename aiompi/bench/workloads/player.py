"""Carries out the driver's commands about workloads, the same way for every runner."""

from importlib import import_module

import aiompi as MPI

from .base import Workload
from .serve import Command


class Player:
    """Holds a workload and its buffers from one turn to the next."""

    workload: Workload

    def __init__(self, comm: MPI.Intracomm, pkl5_comm: MPI.Intracomm) -> None:
        """`pkl5_comm` is for the rows that give a peer its faster way to send large objects."""
        self.comm = comm
        self.pkl5_comm = pkl5_comm

    async def obey(self, command: Command) -> float:
        """Load a workload and return its operations a round, or take a turn and return its time."""
        if "workload" in command:
            module, name = command["workload"].split(":")  # ".module" is one of this package.
            workload_class: type[Workload] = getattr(import_module(module, __package__), name)
            comm = self.pkl5_comm if command["pkl5"] else self.comm
            self.workload = workload_class(comm, command["size"])
            return workload_class.operations_per_round
        return await self.workload.take_turn(command["rounds"])
