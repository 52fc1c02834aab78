"""`Properties`: what a communicator keeps in its context beside its members."""

from aiompi._util.keyvals import Attributes
from aiompi.comm.topology.cartesian import Grid
from aiompi.comm.topology.graph import DistributedGraph, Graph
from aiompi.core.context import Context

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
        """By id, what is left of older meetings. See `aiompi.comm.subgroups`."""


def properties_of(context: Context) -> Properties:
    """The properties of ``context``. Most communicators never need any."""
    if context.properties is None:
        context.properties = Properties()
    properties: Properties = context.properties
    return properties


def topology_of(context: Context) -> Topology | None:
    """The topology of ``context``, if it has one."""
    return None if context.properties is None else properties_of(context).topology
