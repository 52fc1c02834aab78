"""The keys that ranks publish through PMI, such as their business cards, and a cache. No I/O."""

from collections.abc import Callable

Answer = Callable[[dict[str, str]], None]
Lookup = tuple[list[str], Answer]


class KeyStore:
    """All keys of a job."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}

    def put(self, key: str, value: str) -> None:
        """Store a value."""
        self.values[key] = value

    def look_up(self, keys: list[str], answer: Answer) -> None:
        """Call ``answer`` with those of ``keys`` that exist, and their values."""
        answer({key: self.values[key] for key in keys if key in self.values})


class KeyCache(KeyStore):
    """Has ``fetch`` ask for the keys that it lacks. The misses during a request share the next."""

    def __init__(self, fetch: Callable[[list[str]], None]) -> None:
        super().__init__()
        self._fetch = fetch
        self._put_since_barrier: dict[str, str] = {}
        self._asked: list[Lookup] = []
        self._queued: list[Lookup] = []

    def put(self, key: str, value: str) -> None:
        self.values[key] = self._put_since_barrier[key] = value

    def look_up(self, keys: list[str], answer: Answer) -> None:
        self._serve([(keys, answer)])

    def on_fetched(self, found: dict[str, str]) -> None:
        """Take the answer to the request. The keys that it lacks do not exist."""
        self.values |= found
        asked, queued, self._asked, self._queued = self._asked, self._queued, [], []
        for keys, answer in asked:
            super().look_up(keys, answer)
        self._serve(queued)

    def on_barrier(self) -> None:
        """All ranks have reached a barrier, before which any key may have been put again."""
        self.values, self._put_since_barrier = self._put_since_barrier, {}

    def _serve(self, lookups: list[Lookup]) -> None:
        for keys, answer in lookups:
            if all(key in self.values for key in keys):
                super().look_up(keys, answer)
            else:
                self._queued.append((keys, answer))
        if self._queued and not self._asked:
            self._asked, self._queued = self._queued, []
            wanted = dict.fromkeys(key for keys, _ in self._asked for key in keys)
            self._fetch([key for key in wanted if key not in self.values])
