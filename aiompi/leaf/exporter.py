"""`Exporter`: the buffer protocol for a Python class, which Python itself has only from 3.12 on."""


class Exporter:
    """Exports the memory of its ``_view``."""

    _view: memoryview

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(self._view)
