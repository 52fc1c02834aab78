"""`Info`: MPI's dictionary of string hints."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from aiompi._util.arguments import below, labelled, text
from aiompi._util.handles import HandleMethods
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

MAX_INFO_KEY = 255
MAX_INFO_VAL = 1024

Items: TypeAlias = "Info | Mapping[str, str] | Iterable[tuple[str, str]]"


def checked_key(key: Any) -> str:
    """``key`` as a str that can be a key."""
    checked = text(key, "the Info key", MAX_INFO_KEY, ErrorClass.INFO_KEY)
    if not checked:
        raise ArgumentValueError("the Info key is ''; give a name", ErrorClass.INFO_KEY)
    return checked


def hints_of(info: Any, what: str) -> dict[str, str]:
    """A copy of the hints in an ``info`` argument. None and ``INFO_NULL`` have none."""
    if info is not None and not isinstance(info, Info):
        raise ArgumentTypeError(
            f"{what} is {info!r}; give an Info, such as Info.Create(mapping), or INFO_NULL",
            ErrorClass.INFO,
        )
    return {} if info is None or not info._entries else info._entries.copy()


class Info(HandleMethods):
    """A dictionary of string hints, in the order in which the keys were first set.

    Make one with `Create`, and use it through MPI's methods or as a mapping. All methods are local.
    Keys have 1 to ``MAX_INFO_KEY`` characters, and values at most ``MAX_INFO_VAL``.

    ``Info()`` equals ``INFO_NULL``. The lower-case methods read a null handle as empty, and the
    others raise `ValueError`. An `Info` is true unless it is null, even if it is empty. ``==``
    compares handles, not contents. ``INFO_ENV`` describes this process, and can't be changed.
    """

    __module__ = "aiompi"

    def __init__(self, info: "Info | None" = None) -> None:
        if info is not None and not isinstance(info, Info):
            raise ArgumentTypeError(f"Info: info is {info!r}; Info.Create(items) takes a mapping")
        self._entries: dict[str, str] | None = None if info is None else info._entries

    def _readable(self) -> dict[str, str]:
        if self._entries is None:
            raise ArgumentValueError(
                "the Info is INFO_NULL, or was freed; make one with Info.Create()", ErrorClass.INFO
            )
        return self._entries

    def _writable(self) -> dict[str, str]:
        if self == INFO_ENV:
            raise ArgumentValueError(
                "INFO_ENV can't be changed or freed; use INFO_ENV.Dup()", ErrorClass.INFO
            )
        return self._readable()

    def _id_key(self) -> int:
        return id(self._entries)

    def __bool__(self) -> bool:
        return self._entries is not None

    def __eq__(self, other: object) -> bool:
        return self._entries is other._entries if isinstance(other, Info) else NotImplemented

    def __repr__(self) -> str:
        return f"<aiompi.Info {self._entries if self else 'null'}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is INFO_NULL or self is INFO_ENV:
            return "INFO_ENV" if self else "INFO_NULL"
        if not self or self == INFO_ENV:
            return type(self), (INFO_ENV if self else None,)
        return type(self).Create, (self.items(),)

    @classmethod
    def Create(cls, items: "Items | None" = None) -> Self:
        """Return a new `Info`.

        Args:
            items: Its first contents: an `Info`, a mapping, or pairs of key and value.
        """
        info = cls.__new__(cls)
        info._entries = {}
        if items is not None:
            info.update(items)
        return info

    @classmethod
    def Create_env(cls, args: Sequence[str] | None = None) -> Self:
        """Return a new `Info` with this process's ``command``, ``argv``, ``host`` and ``arch``.

        Args:
            args: The command line to describe. The default is ``sys.argv``.
        """
        words = [
            text(word, what, sys.maxsize, ErrorClass.ARG)
            for word, what in labelled(sys.argv if args is None else args, "Create_env: args")
        ]
        system = os.uname()
        facts = {
            "command": "".join(words[:1]),
            "argv": " ".join(words[1:]),
            "host": system.nodename,
            "arch": system.machine,
        }
        return cls.Create({key: value[:MAX_INFO_VAL] for key, value in facts.items() if value})

    def Free(self) -> None:
        """Make this handle null.

        Raises:
            ValueError: It is null already, or is ``INFO_ENV``.
        """
        self._writable()
        self._entries = None

    def free(self) -> None:
        """As `Free`, but null and predefined handles are no error. ``INFO_ENV`` stays as it is."""
        if self is not INFO_ENV:
            self._entries = None

    def Dup(self) -> Self:
        """Return a new `Info` with the same items."""
        return self.Create(self._readable())

    def Get(self, key: str) -> str | None:
        """Return the value of ``key``, or None if it is not set."""
        return self._readable().get(checked_key(key))

    def Set(self, key: str, value: str) -> None:
        """Set ``key`` to ``value``.

        Raises:
            TypeError: The key or the value is not a string.
            ValueError: The key is empty, or the key or the value is too long.
        """
        what = f"the value for Info key {key!r}"
        self._writable()[checked_key(key)] = text(value, what, MAX_INFO_VAL, ErrorClass.INFO_VALUE)

    def Delete(self, key: str) -> None:
        """Remove ``key``.

        Raises:
            ValueError: The key is not set. The error class is ``ERR_INFO_NOKEY``.
        """
        if self._writable().pop(checked_key(key), None) is None:
            raise ArgumentValueError(
                f"the Info has no key {key!r}; it has {self.keys()}", ErrorClass.INFO_NOKEY
            )

    def Get_nkeys(self) -> int:
        """Return the number of keys."""
        return len(self._readable())

    def Get_nthkey(self, n: int) -> str:
        """Return key number ``n``, counted from 0.

        Raises:
            ValueError: There is no such key.
        """
        return self.keys()[below(self.Get_nkeys(), n, "Get_nthkey: n", ErrorClass.ARG)]

    def __len__(self) -> int:
        return len(self._entries or ())

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> str:
        value = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: str) -> None:
        if not self:
            raise KeyError(key)
        self.Set(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def get(self, key: str, default: str | None = None) -> str | None:
        """Return the value of ``key``, or ``default`` if it is not set."""
        value = self.Get(key) if self else None
        return default if value is None else value

    def keys(self) -> list[str]:
        """Return a list of the keys."""
        return list(self._entries or ())

    def values(self) -> list[str]:
        """Return a list of the values."""
        return [value for _, value in self.items()]

    def items(self) -> list[tuple[str, str]]:
        """Return a list of the pairs of key and value."""
        return list((self._entries or {}).items())

    def update(self, items: Items = (), **kwds: str) -> None:
        """Set each of ``items`` and ``kwds``."""
        if not self:
            raise KeyError("INFO_NULL can hold no key")
        try:
            pairs = dict(items, **kwds)
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                f"the items are {items!r}; give a mapping, or pairs of key and value",
                ErrorClass.INFO,
            ) from None
        for key, value in pairs.items():
            self.Set(key, value)

    def pop(self, key: str, *default: str) -> str:
        """Remove ``key`` and return its value, or ``default`` if it is not set.

        Raises:
            KeyError: The key is not set, and there is no default.
        """
        if default and key not in self:
            return default[0]
        value = self[key]
        self.Delete(key)
        return value

    def popitem(self) -> tuple[str, str]:
        """Remove the last key, and return it with its value.

        Raises:
            KeyError: The `Info` is empty.
        """
        if not self._entries:
            raise KeyError("the Info is empty")
        return self._writable().popitem()

    def copy(self) -> Self:
        """As `Dup`, but a null handle gives a null handle."""
        return self.Dup() if self else type(self)()

    def clear(self) -> None:
        """Remove every key."""
        if self:
            self._writable().clear()


class InfoMethods:
    """The info methods of `Comm` and `Win`. All are local."""

    def _hints(self, call: str) -> dict[str, str]:
        """The object's hints. For a null handle, raise an error that names ``call``."""
        raise NotImplementedError

    def Get_info(self) -> Info:
        """Return a new `Info` with a copy of the object's hints."""
        return Info.Create(self._hints("Get_info"))

    def Set_info(self, info: Info) -> None:
        """Add hints, or replace some. `Get_info` reports them, and they change no behaviour.

        Raises:
            TypeError: ``info`` is not an `Info`.
        """
        self._hints("Set_info").update(hints_of(info, "Set_info: info"))

    @property
    def info(self) -> Info:
        """The object's hints. See `Get_info` and `Set_info`."""
        return self.Get_info()

    @info.setter
    def info(self, info: Info) -> None:
        self.Set_info(info)


INFO_NULL = Info()
INFO_ENV = Info()
"""How this process was started. It can't be changed."""
INFO_ENV._entries = Info.Create_env()._entries
