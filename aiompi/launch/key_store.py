"""The keys that ranks publish through PMI, such as their business cards, and a cache of them.

What one host's ranks put between two barriers is a *group*. A cache fetches whole groups, because
the ranks of a host tend to need the cards of the same few other hosts. No I/O.
"""

from collections.abc import Callable, Iterable

Group = dict[str, str]
Answer = Callable[[list[Group]], None]


class KeyStore:
    """Values by key."""

    def __init__(self) -> None:
        self._group_of: dict[str, Group] = {}
        self._open_groups: dict[str, Group] = {}

    def put(self, key: str, value: str, host: str = "") -> None:
        """Store a value from a rank of ``host``."""
        self._group_of.get(key, {}).pop(key, None)
        group = self._group_of[key] = self._open_groups.setdefault(host, {})
        group[key] = value

    def get(self, key: str) -> str | None:
        """The value, if there is one."""
        return self._group_of.get(key, {}).get(key)

    def look_up(self, keys: list[str], answer: Answer) -> None:
        """Call ``answer`` with the groups that hold any of ``keys``."""
        groups = (self._group_of[key] for key in keys if key in self._group_of)
        answer(list({id(group): group for group in groups}.values()))

    def on_barrier(self) -> None:
        """All ranks have reached a barrier."""
        self._open_groups = {}


class KeyCache(KeyStore):
    """Has ``fetch`` ask for the keys that it lacks, one request at a time.

    The caller passes the answer's groups to `add`, and then calls `on_fetched`.
    """

    def __init__(self, fetch: Callable[[list[str]], None]) -> None:
        super().__init__()
        self._fetch = fetch
        self._asked: list[tuple[list[str], Answer]] = []
        self._queued: list[tuple[list[str], Answer]] = []

    def look_up(self, keys: list[str], answer: Answer) -> None:
        self._serve([(keys, answer)])

    def add(self, group: Group) -> None:
        """Keep a group."""
        self._group_of.update(dict.fromkeys(group, group))

    def update(self, key: str, value: str) -> None:
        """Change the value of ``key``, if it is cached."""
        self._group_of.get(key, {})[key] = value

    def on_fetched(self) -> None:
        """The request has been answered. Its keys that are still missing do not exist."""
        asked, queued, self._asked, self._queued = self._asked, self._queued, [], []
        for keys, answer in asked:
            super().look_up(keys, answer)
        self._serve(queued)

    def on_barrier(self) -> None:
        self._group_of = {}  # a key may have been put again

    def _serve(self, requests: Iterable[tuple[list[str], Answer]]) -> None:
        for keys, answer in requests:
            if all(key in self._group_of for key in keys):
                super().look_up(keys, answer)
            else:
                self._queued.append((keys, answer))
        if self._queued and not self._asked:
            self._asked, self._queued = self._queued, []
            wanted = dict.fromkeys(key for keys, _ in self._asked for key in keys)
            self._fetch([key for key in wanted if key not in self._group_of])
