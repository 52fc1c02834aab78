"""Transports carry frames between peers, and know nothing of tags or communicators.

A third party subclasses `aiompi.transports.table.Transport` and registers the class in the
entry-point group ``aiompi.transports``.
"""
