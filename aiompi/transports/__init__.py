"""Transports, which MPICH's nemesis channel calls network modules (netmods).

A transport carries frames between two ranks, and knows nothing of tags or communicators.

- `table`: the netmod function table, `Transport`, and the callbacks into the core.
- `selection`: which transports a job starts, and which one it uses for a peer.
- `self_transport`, `shm`, `tcp`, `ofi`: the built-in transports.
- `sockets`: a base class for transports on stream sockets.
- `interfaces`, `rails`: a host's addresses and network cards, and which of them a rank uses.
- `remote`: the optional RMA interface.

A third party subclasses `aiompi.transports.table.Transport` and registers the class in the
entry-point group ``aiompi.transports``.
"""
