"""Makes the blocking form of an awaited class or function from its signature.

A blocking handle holds an awaited one. Each of its methods is a `BlockingFunction`. That unwraps
the handles in the arguments, calls the awaited method, waits, and wraps the handles in the result.
`Rules` tells it which parameters and results need that.

A class whose objects may lie inside an argument, as a datatype lies in a buffer spec, is a subclass
of the awaited class instead. Only its errors and results are converted.
"""

import inspect
import operator
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import aiompi
from aiompi._util.introspection import returns_coroutine
from aiompi.blocking.exceptions import MODULE, Exception, translated
from aiompi.core.blocking import block_on
from aiompi.core.operation import Operation
from aiompi.core.receive import Receive
from aiompi.errors import ErrorClass, MPIError, PeerLeftError
from aiompi.leaf import blocking as leaf
from aiompi.leaf import lock
from aiompi.leaf.blocking import BlockingFunction, new_handle

Class = TypeVar("Class", bound=type)

AWAITED_ONLY = {
    *("add_done_callback", "remove_done_callback", "cancelled", "done", "exception", "result"),
    *("get_loop", "messages", "discard", "wait_failed", "transport", "locked", "ibarrier"),
    *("ibcast", "igather", "iscatter", "iallgather", "ialltoall", "ireduce", "iallreduce"),
    *("iscan", "iexscan", "ineighbor_allgather", "ineighbor_alltoall"),
}
"""The methods that mpi4py lacks."""
HANDLE_PARAMETERS = {
    **dict.fromkeys(("comm", "peer_comm"), "Comm"),
    **dict.fromkeys(("group", "group1", "group2", "local_group", "remote_group"), "Group"),
    **{name.lower(): name for name in ("Info", "Op", "Errhandler", "Session")},
    "requests": "Request",
}
C_INTS = {
    *("dest", "source", "root", "rank", "target_rank", "local_leader", "remote_leader", "tag"),
    *("sendtag", "recvtag", "color", "key", "keyval", "errorcode", "errorclass", "assertion"),
}
"""The parameters that have 32 bits in MPI."""
HAS_HANDLES = re.compile(
    r"Self|Started|equest|Message|[cC]omm|Group|Info|Errhandler|Datatype|Op\b|memoryview"
)
"""Matches the return annotation of a call whose result needs wrapping."""
NEEDS_NO_PARTICULAR_MESSAGE = re.compile(r"(?i)test|waitany|waitsome|im?probe")
RETURN_NOTHING = {
    *("Recv", "Sendrecv", "Sendrecv_replace", "Put", "Get", "Accumulate", "Get_accumulate"),
    *("Fetch_and_op", "Compare_and_swap"),
}
"""Awaited, these return a status or a request."""
NEVER_A_SUBCLASS = {"f2py", "fromint", "fromhandle", "Shrink", "Ishrink"}
NEVER_A_SUBCLASS |= {"Create_from_group", "Create_from_groups"}

CLASSES: dict[type, type[Any]] = {}
"""The blocking class for each awaited class of handles."""
QUICK_CLASSES: dict[type, type[Any]] = {}
"""Those whose new handles need nothing from `wrap` but their class."""
BY_NAME: dict[str, type[Any]] = {}
CONVERTERS: dict[type, Callable[[Any], Any]] = {}
"""For the other types that a result may have, and for handles that need more than their class."""
CONSTANTS: dict[str, Any] = {}
"""The predefined handles. Of several names for one handle, this has only the first."""


class Handle(leaf.Handle):
    """What every class of blocking handles has."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    _awaited: ClassVar[Any]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls) -> None:
        """As in mpi4py, a property such as ``rank`` calls a subclass's own ``Get_rank``."""
        methods = [] if cls.__module__.startswith(__package__) else list(vars(cls))
        for method in [name for name in methods if name.startswith(("Get_", "Is_"))]:
            name = method.removeprefix("Get_").lower()
            if isinstance(inherited := getattr(cls, name, None), property) and name not in methods:
                setattr(cls, name, inherited.getter(operator.methodcaller(method)))

    @classmethod
    def _copy(cls, other: Any) -> Self:
        """What ``cls(other)`` gives."""
        if other is not None and not isinstance(other, cls._kind()):
            raise TypeError(f"{cls.__name__}: give a {cls._kind().__name__}, not {other!r}")
        try:
            awaited = cls._awaited(None if other is None else other._aio)
        except MPIError as error:
            raise translated(error) from None
        handle: Self = new_handle(cls, awaited, None)
        return handle

    @classmethod
    def _kind(cls) -> Any:
        """The class, such as `Comm`, that this one is or derives from."""
        return next(each for each in reversed(cls.__mro__) if "_awaited" in vars(each))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Handle):
            return NotImplemented
        return self is other or bool(self._aio == other._aio)

    def __reduce__(self) -> str | tuple[Any, ...]:
        reduced = reduce_constant(self)
        if reduced is None:
            raise ValueError(f"cannot serialize {self!r}; only predefined and null handles can be")
        return reduced


def reduce_constant(handle: Any) -> str | tuple[Any, ...] | None:
    """The ``__reduce__`` of a handle that is predefined, equal to one, or null."""
    for name, constant in CONSTANTS.items():
        if constant is handle:
            return name
    if not handle:
        return type(handle), ()
    for constant in CONSTANTS.values():
        if constant == handle:
            return type(handle), (constant,)
    return None


def wrap(awaited: Any) -> Any:
    """Return the blocking form of an awaited communicator or other handle.

    Both refer to one object, and may be used in turn. `Comm.aio` is the way back.

    Raises:
        TypeError: ``awaited`` is no handle of `aiompi`.
    """
    wrapped = blocking_form(awaited)
    if not isinstance(wrapped, Handle | aiompi.Datatype):
        raise TypeError(f"wrap: {awaited!r} is no handle of aiompi")
    return wrapped


def blocking_form(value: Any) -> Any:
    """``value``, with a blocking handle in place of each awaited one."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(blocking_form, value))
    if kind is dict:
        return {key: blocking_form(each) for key, each in value.items()}
    if kind in CONVERTERS:
        return CONVERTERS[kind](value)
    for base in kind.__mro__:
        if base in CLASSES:
            return new_handle(CLASSES[base], value, None)
    return value


class Rules:
    """What a `BlockingFunction` does for one function or method, and its rare paths.

    Args:
        owner: The blocking class, or None for a function.
        name: The public name.
        target: What to call.
        function: The awaited function, whose signature and text these are.
        is_class_method: Whether the first argument is a class.
    """

    errors = MPIError
    classes = QUICK_CLASSES
    rare: Callable[..., Any]

    def __init__(
        self, owner: Any, name: str, target: Any, function: Any, is_class_method: bool = False
    ) -> None:
        self.__name__, self.__module__, self.__doc__ = name, MODULE, function.__doc__
        self.__qualname__ = name if owner is None else f"{owner.__name__}.{name}"
        self.target, self.function = target, inspect.unwrap(function)
        self.wait = block_on if returns_coroutine(self.function) else None
        code, annotations = self.function.__code__, self.function.__annotations__
        self.names: tuple[str, ...] = code.co_varnames[: code.co_argcount]
        self.positions = {name: position for position, name in enumerate(self.names)}
        self.kinds = [_kind_of(name, annotations.get(name)) for name in self.names]
        classes = [BY_NAME.get(HANDLE_PARAMETERS.get(name, ""), Handle) for name in self.names]
        self.holds = owner is not None and issubclass(owner, Handle)
        self.awaited_class = owner._awaited if self.holds and is_class_method else None
        if self.holds and not is_class_method:
            self.kinds[0], classes[0] = leaf.HANDLE, owner
        self.handle_classes = tuple(classes)
        result = str(annotations.get("return"))
        self.owns = re.search("Started|equest|Message", result) is not None and not is_class_method
        gives_own_class = re.search(r"Self|Message|Op\b" if is_class_method else "Self", result)
        if name == "cast" or not (HAS_HANDLES.search(result) or "Status]" in result):
            self.result_kind = leaf.AS_IS
        elif name in RETURN_NOTHING:
            self.result_kind = leaf.DROPPED
        elif self.holds and name not in NEVER_A_SUBCLASS and gives_own_class:
            self.result_kind = leaf.WRAPPED_AS_SELF
        else:
            self.result_kind = leaf.WRAPPED

    @property
    def __signature__(self) -> inspect.Signature:
        parameters = inspect.signature(self.function).parameters.values()
        return inspect.Signature(
            [
                each.replace(annotation=each.empty, default=_default_of(each.default))
                for each in parameters
                if each.kind != each.KEYWORD_ONLY
            ]
        )

    def argument(self, position: int, given: Any) -> Any:
        """What the awaited call gets for ``given``. This raises where mpi4py's signature would."""
        kind, cls = self.kinds[position], self.handle_classes[position]
        what = f"{self.__name__}: {self.names[position]}"
        if kind in (leaf.INT, leaf.WIDE_INT):
            if not (hasattr(given, "__index__") or hasattr(given, "__int__")):
                raise TypeError(f"{what} is {given!r}; give an int")
            if kind == leaf.INT and not -(2**31) <= int(given) < 2**31:
                raise OverflowError(f"{what} is {given}, which does not fit 32 bits")
            return int(given)
        if kind == leaf.HANDLES and hasattr(given, "__getitem__") and hasattr(given, "__len__"):
            handles = [given[index] for index in range(len(given))]
            if all(isinstance(each, cls) for each in handles):
                return tuple([each._aio for each in handles])
        elif kind != leaf.HANDLES and isinstance(given, cls):
            return given._aio
        elif kind == leaf.OPTIONAL_HANDLE:
            if not isinstance(given, list | tuple):
                return given
            return [each._aio if isinstance(each, cls) else each for each in given]
        wanted = f"a list of {cls.__name__}s" if kind == leaf.HANDLES else f"a {cls.__name__}"
        raise TypeError(f"{what} is {given!r}; give {wanted} of {MODULE}")

    def result(self, value: Any, first: Any) -> Any:
        """What the caller gets for ``value``. ``first`` is the call's first argument."""
        result = blocking_form(value)
        if type(result) is tuple and self.result_kind == leaf.WRAPPED_AS_SELF:
            return self._as_subclass(result[0], first), *result[1:]
        if self.owns and isinstance(result, Handle):
            result._owner = first
        if self.result_kind == leaf.WRAPPED_AS_SELF:
            return self._as_subclass(result, first)
        return result

    @staticmethod
    def convert_added(statuses: list[Any], known: int) -> None:
        """The call has added awaited `Status` objects to a list that had ``known`` items."""
        statuses[known:] = map(BY_NAME["Status"], statuses[known:])

    def _as_subclass(self, handle: Any, first: Any) -> Any:
        cls: Any = first if isinstance(first, type) else type(first)
        if handle is None or type(handle) is cls:
            return handle
        made = cls.__new__(cls)
        made._aio, made._owner = handle._aio, handle._owner
        return made

    def failed(self, error: MPIError, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        """Raise mpi4py's exception for ``error``, or return what mpi4py would go on with."""
        arguments = *args, *keywords.values()
        if isinstance(error, PeerLeftError) and NEEDS_NO_PARTICULAR_MESSAGE.match(self.__name__):
            # In MPI, a rank that has ended is only silent.
            if "probe" in self.__name__:
                return None if self.result_kind != leaf.AS_IS else False
            given = dict(zip(self.names, args, strict=False)) | keywords
            first, requests = given.pop(self.names[0]), given.get("requests", args[:1])
            if _make_pending(requests, error):
                if self.wait is None:
                    return function(*args, **keywords)
                null = BY_NAME["Request"]()
                others = [null if type(r._aio._operation) is Unmatchable else r for r in requests]
                if any(each._aio._active for each in others):
                    return function(first, **given | {"requests": others})
        raised = translated(error)
        if isinstance(raised, Exception):
            if "statuses" in self.positions and not isinstance(error, ValueError | TypeError):
                raised.error_code = int(ErrorClass.IN_STATUS)
                raised.args = (raised.error_code,)
            if hasattr(error, "_handled"):
                return None
            holder = _handler_holder(arguments)
            if (action := holder._error_action()) is not None:
                holder._invoke(action, raised)
                return None
        raise raised


class Unmatchable(Operation):
    """Stands for a receive from a rank that has left. Only a wait for it gets the error."""

    def __init__(self, receive: Operation) -> None:
        super().__init__(receive.engine, receive.name, receive.rank, receive.peer_rank, receive.tag)
        self.failure = receive.error and receive.error.with_traceback(None)

    def watch(self, watcher: Any) -> None:
        super().watch(watcher)
        self.finish(self.failure)


def _make_pending(requests: Any, error: MPIError) -> bool:
    """Make the receive that has raised ``error`` pending again. False if there is none."""
    with lock.held:
        for handle in [each._aio for each in requests]:
            receive = handle._operation
            if isinstance(receive, Receive | Unmatchable) and receive.error is error:
                handle._operation, handle._active = Unmatchable(receive), True
                handle._observed = True  # so that dropping it watches for no error
                return True
    return False


def _kind_of(name: str, annotation: Any) -> int:
    if name == "requests":
        return leaf.HANDLES
    if name == "statuses":
        return leaf.STATUSES
    if name in HANDLE_PARAMETERS:
        optional = re.search("None|Function|Callable|Sequence", str(annotation))
        return leaf.OPTIONAL_HANDLE if optional else leaf.HANDLE
    if annotation is int or annotation == "int":
        return leaf.INT if name in C_INTS else leaf.WIDE_INT
    return leaf.AS_IS


def _default_of(default: Any) -> Any:
    wrapped = blocking_form(default)
    if wrapped is default:
        return default
    return next((each for each in CONSTANTS.values() if each == wrapped), wrapped)


def _handler_holder(arguments: Any) -> Any:
    """The awaited handle whose error handler a call with these arguments uses."""
    for each in arguments:
        if isinstance(each, type) and issubclass(each, Handle) and each._kind().__name__ == "File":
            return each._awaited()
        if type(each) is list and each:
            each = each[0]
        while isinstance(each, Handle):
            if hasattr(each._aio, "_error_action"):
                return each._aio
            each = each._owner
    return aiompi.COMM_SELF


def blocking_function(name: str) -> Any:
    """The blocking form of the function ``aiompi.name``."""
    function = getattr(aiompi, name)
    rules = Rules(None, name, function, function)
    is_plain = not rules.names and rules.wait is None and rules.result_kind == leaf.AS_IS
    return function if is_plain else BlockingFunction(rules)


def _blocking_property(cls: Any, name: str, member: Any) -> property:
    def field(self: Any) -> None:
        """Stands for the getter of a compiled property, which has no signature."""

    def store(self: Any, value: Any) -> None:
        member.__set__(self, value._aio if isinstance(value, Handle) else value)

    field.__doc__ = member.__doc__
    getter = getattr(member, "fget", None)
    get = Rules(cls, name, getter or operator.attrgetter(name), getter or field)
    if getattr(member, "fset", None) is None:
        return property(BlockingFunction(get))
    return property(BlockingFunction(get), BlockingFunction(Rules(cls, name, store, store)))


def _blocking_member(cls: Any, name: str, member: Any, rare: Any = None) -> Any:
    """The blocking form of a member of the awaited class, or None if it needs none."""
    is_field = inspect.isdatadescriptor(member) and issubclass(cls, Handle)
    if is_field or isinstance(member, property):
        return _blocking_property(cls, name, member)
    is_class_method = isinstance(member, classmethod)
    function = member.__func__ if is_class_method else member
    if not hasattr(function, "__code__"):
        return None
    rules = Rules(cls, name, function, function, is_class_method)
    if rare is not None:
        parameter, rules.rare = rare
        rules.kinds[rules.positions[parameter]] = leaf.RARE
    method = BlockingFunction(rules)
    return classmethod(method) if is_class_method else method


def _members(awaited: Any) -> dict[str, Any]:
    found = {name: each for base in reversed(awaited.__mro__) for name, each in vars(base).items()}
    return {name: each for name, each in found.items() if name[0] != "_" or name == "__call__"}


def derived_from(awaited: type) -> Callable[[Class], Class]:
    """A class decorator that adds the blocking form of each public member of ``awaited``.

    Where the class or a base defines ``name`` itself, the blocking form is ``_derived_name``. The
    class's ``_RARE`` may give, for a name, a parameter and a function. A call with an argument
    other than None for that parameter then goes to that function.
    """

    def derive(cls: Any) -> Any:
        inherited = _members(cls._awaited) if hasattr(cls, "_awaited") else {}
        cls._awaited, cls.__module__, cls.__doc__ = awaited, MODULE, cls.__doc__ or awaited.__doc__
        BY_NAME[cls.__name__] = cls
        if issubclass(cls, Handle):
            CLASSES[awaited] = QUICK_CLASSES[awaited] = cls
        own = [vars(base) for base in cls.__mro__ if base.__module__.startswith(__package__)]
        for name, member in _members(awaited).items():
            if name not in AWAITED_ONLY and inherited.get(name) is not member:
                made = _blocking_member(cls, name, member)
                defined = name in vars(cls) or hasattr(cls, f"_derived_{name}")
                if (rare := vars(cls).get("_RARE", {}).get(name)) is not None:
                    setattr(cls, name, _blocking_member(cls, name, member, rare))
                    defined = True
                if made is not None:
                    mixed_in = any(name in each for each in own if "_awaited" not in each)
                    setattr(cls, f"_derived_{name}" if defined or mixed_in else name, made)
        return cls

    return derive
