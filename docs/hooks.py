"""Generates the parts of the site that are not written by hand. ``mkdocs.yml`` loads it.

The ``on_*`` functions are MkDocs hooks. They add the README, CONTRIBUTING.md, the launcher's
options and the pages of the API reference. `PublicNames` tells griffe, which reads the docstrings
for mkdocstrings, what it cannot see in the source.
"""

import functools
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import aiompi

ROOT = Path(__file__).parents[1]
COPIED = {"index.md": "README.md", "contributing.md": "CONTRIBUTING.md"}
PUBLIC_MODULES = ["aiompi", "aiompi.darray", "aiompi.testing"]
TRANSPORT_MODULES = [f"aiompi.transports.{name}" for name in ("table", "sockets", "remote")]
FIXTURES = ["comm", "module_comm", "shared_tmp_path"]
CONSTANTS = (
    "The constants mean what they do in MPI. [`Datatype`][aiompi.Datatype] describes the predefined"
    " types, [`Op`][aiompi.Op] the operations, and [`Comm`][aiompi.Comm] the attribute keys.\n\n"
)


def exported(module: str) -> dict[str, Any]:
    """The objects in a module's ``__all__``, by their full names."""
    imported = importlib.import_module(module)
    return {f"{module}.{name}": getattr(imported, name) for name in sorted(imported.__all__)}


def entry(path: str, level: int = 2, **options: object) -> str:
    """The mkdocstrings block that documents one object."""
    return f"::: {path}\n    options: { ({'heading_level': level} | options) }\n\n"


def names_class(path: str, value: object) -> bool:
    """False also for a class's second name, such as ``memory``."""
    return isinstance(value, type) and path.endswith(f".{value.__name__}")


@functools.cache
def public_base(value: type) -> type | None:
    public = exported("aiompi").values()
    return next((base for base in value.__mro__[1:] if any(base is each for each in public)), None)


def own_members(value: type) -> list[str]:
    """A class's public members, with those of its mixins but without those of a public base."""
    base = public_base(value)
    return [
        name
        for owner in value.__mro__
        if owner.__module__.startswith("aiompi") and not (base and issubclass(base, owner))
        for name in vars(owner)
        if not name.startswith("_")
    ]


def reference() -> dict[str, str]:
    """The pages of the API reference, by their titles."""
    pages = {title: f"# {title}\n\n" for title in ("Functions", "Constants", "Errors")}
    pages["Constants"] += CONSTANTS
    for path, value in exported("aiompi").items():
        if inspect.isroutine(value):
            pages["Functions"] += entry(path)
        elif not names_class(path, value):
            pages["Constants"] += entry(path, separate_signature=False, show_labels=False)
        else:
            own = [f"^({'|'.join(own_members(value))})$"] if public_base(value) else ["!^_"]
            if issubclass(value, BaseException):
                pages["Errors"] += entry(path, filters=own)
            else:
                pages[value.__name__] = entry(path, 1, filters=own)
    for module in PUBLIC_MODULES[1:]:
        pages[module] = f"# {module}\n\n" + "".join(map(entry, exported(module)))
    pages["aiompi.testing"] += entry("aiompi.testing.marker", members=False)
    pages["aiompi.testing"] += entry("aiompi.testing.fixtures", members=FIXTURES)
    pages["Transport interface"] = "# Transport interface\n\n" + "".join(
        entry(module, show_root_full_path=True, inherited_members=False)
        for module in TRANSPORT_MODULES
    )
    return pages


def location(title: str) -> str:
    return f"reference/{title.lower().replace(' ', '-')}.md"


def on_config(config: MkDocsConfig) -> None:
    section = next(item for item in config.nav if "API reference" in item)
    section["API reference"] = [{title: location(title)} for title in reference()]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for title, text in reference().items():
        files.append(File.generated(config, location(title), content=text))
    for page, source in COPIED.items():
        text = (ROOT / source).read_text("utf-8").replace("](docs/", "](")
        text = text.replace("](CONTRIBUTING.md", "](contributing.md")
        files.append(File.generated(config, page, content=text))


def on_page_markdown(markdown: str, **_: object) -> str:
    marker = "<!-- launcher options -->"
    if marker not in markdown:
        return markdown
    usage = subprocess.check_output([sys.executable, "-m", "aiompi.launch", "--help"], text=True)
    return markdown.replace(marker, f"```text\n{usage}```")


def on_post_build(config: MkDocsConfig) -> None:
    """Fail if a public name, or a method or property of a public class, is not in the reference."""
    url = config.plugins["autorefs"].get_item_url
    for module in PUBLIC_MODULES:
        for path, value in exported(module).items():
            url(path)
            if names_class(path, value):
                for name in own_members(value):
                    url(f"{path}.{name}")


class PublicNames(griffe.Extension):
    """Gives ``aiompi`` the names that it loads lazily, and links to them from docstrings."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        # A method under `if TYPE_CHECKING` only narrows the type of the one that it overrides.
        for name, member in list(cls.members.items()):
            if not member.is_alias and member.is_function and not member.runtime:
                cls.del_member(name)

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name in aiompi.__all__:
            module = aiompi._LOADED_ALONE.get(name, "aiompi._api")
            pkg.set_member(name, alias := griffe.Alias(name, f"{module}.{name}"))
            try:
                alias.resolve_target()
            except griffe.AliasResolutionError:  # a constant from `A, B = range(2)`
                pkg.set_member(name, griffe.Attribute(name))
        for name in aiompi.__all__:
            documented, value = pkg[name], getattr(aiompi, name)
            if not documented.is_class:
                link_names(documented, None)
                continue
            if base := public_base(value):
                documented.docstring.value += f"\n\nIt also has the members of `{base.__name__}`."
            link_names(documented, value)
            for member in documented.all_members.keys() & own_members(value):
                complete_method(documented[member], getattr(value, member))
                link_names(documented[member], value)


def complete_method(documented: griffe.Object | griffe.Alias, method: Any) -> None:
    """Add what only the running code shows."""
    if inspect.isroutine(method) and documented.is_attribute:  # made by an assignment
        documented.docstring = griffe.Docstring(method.__doc__ or "")
        documented.labels.clear()
    if inspect.iscoroutinefunction(method) or hasattr(method, "_is_coroutine"):
        documented.labels.add("async")  # a collective is awaited, but is no `async def`


def link_names(documented: griffe.Object | griffe.Alias, owner: type | None) -> None:
    """Turn `Name` in a docstring into a link, if it is public or a member of ``owner``."""

    def link(match: re.Match[str]) -> str:
        prefix, _, name = match[1].removeprefix("aiompi.").rpartition(".")
        holder = getattr(aiompi, prefix) if prefix in aiompi.__all__ else None if prefix else owner
        while isinstance(holder, type):
            if name in own_members(holder):
                return f"[{match[0]}][aiompi.{holder.__name__}.{name}]"
            holder = public_base(holder)
        is_public = not prefix and name in aiompi.__all__
        return f"[{match[0]}][aiompi.{name}]" if is_public else match[0]

    if docstring := documented.docstring:
        docstring.value = re.sub(r"(?<![`\[])`([A-Za-z][\w.]*)`(?!`)", link, docstring.value)
