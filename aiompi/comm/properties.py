"""`Properties`: what a communicator keeps in its context beside its members."""

from aiompi.comm.graphs import DistributedGraph, Graph
from aiompi.comm.grids import Grid
from aiompi.core.context import Context
from aiompi.keyvals import Attributes

Topology = Grid | Graph | DistributedGraph


class Properties:
    """What every handle on one communicator shares."""

    def __init__(self) -> None:
        self.name: str | None = None
        self.hints: dict[str, str] = {}
        self.attributes: Attributes = {}
        self.topology: Topology | None = None
        self.meetings: dict[int, Context] = {}
        """The contexts in which only some of the members make a communicator, by id.

        The least recently used comes first.
        """
        self.counters: dict[int, bytes] = {}
        """By id, what is left of older meetings. See `aiompi.comm.meetings`."""


def properties_of(context: Context) -> Properties:
    """The properties of ``context``. Most communicators never need any."""
    if context.properties is None:
        context.properties = Properties()
    properties: Properties = context.properties
    return properties


def topology_of(context: Context) -> Topology | None:
    """The topology of ``context``, if it has one."""
    return None if context.properties is None else properties_of(context).topology
