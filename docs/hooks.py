"""Generates the parts of the site that are not written by hand. ``mkdocs.yml`` loads it.

The ``on_*`` functions are MkDocs hooks. They add the README, CONTRIBUTING.md, the launcher's
options and the pages of the API reference. `PublicNames` tells griffe, which reads the docstrings
for mkdocstrings, what it cannot see in the source.
"""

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
PLUGIN_MODULES = ["aiompi.testing.marker", "aiompi.testing.fixtures"]
TRANSPORT_MODULES = [f"aiompi.transports.{name}" for name in ("table", "sockets", "remote")]


def exported(module: str) -> dict[str, Any]:
    """The objects in a module's ``__all__``, by their full names."""
    imported = importlib.import_module(module)
    return {f"{module}.{name}": getattr(imported, name) for name in sorted(imported.__all__)}


def entry(path: str, level: int = 2, **options: object) -> str:
    """The mkdocstrings block that documents one object."""
    return f"::: {path}\n    options: { ({'heading_level': level} | options) }\n\n"


def public_base(value: type) -> type | None:
    return next((each for each in value.__mro__[1:] if each.__name__ in aiompi.__all__), None)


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


def class_entry(path: str, value: type, level: int) -> str:
    if (base := public_base(value)) is None:
        return entry(path, level)
    own = entry(path, level, filters=[f"^({'|'.join(own_members(value))})$"])
    return own + f"It also has all the members of [`{base.__name__}`][aiompi.{base.__name__}].\n\n"


def reference() -> dict[str, str]:
    """The pages of the API reference, by their titles."""
    pages = {title: f"# {title}\n\n" for title in ("Functions", "Constants", "Errors")}
    for path, value in exported("aiompi").items():
        if path == "aiompi.Exception":
            pages["Errors"] += entry(path, members=False)
        elif isinstance(value, type) and issubclass(value, BaseException):
            pages["Errors"] += class_entry(path, value, 2)
        elif isinstance(value, type):
            pages[value.__name__] = class_entry(path, value, 1)
        else:
            pages["Functions" if inspect.isroutine(value) else "Constants"] += entry(path)
    for module in PUBLIC_MODULES[1:]:
        pages[module] = entry(module, 1, members=False) + "".join(map(entry, exported(module)))
    pages["aiompi.testing"] += "".join(map(entry, PLUGIN_MODULES))
    pages["Transport interface"] = "# Transport interface\n\n" + "".join(
        entry(module, show_root_full_path=True) for module in TRANSPORT_MODULES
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
            if isinstance(value, type) and path != "aiompi.Exception":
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
            module = "_api" if name in pkg["_api"].members else "rma"
            pkg.set_member(name, alias := griffe.Alias(name, f"aiompi.{module}.{name}"))
            try:
                alias.resolve_target()
            except griffe.AliasResolutionError:  # a constant from `A, B = range(2)`
                pkg.set_member(name, griffe.Attribute(name))
        for name in aiompi.__all__:
            link_names(pkg[name], name)
            if pkg[name].is_class:
                for member in pkg[name].all_members.values():
                    link_names(member, name)


def link_names(documented: griffe.Object | griffe.Alias, owner: str) -> None:
    """Turn `Name` in a docstring into a link, if it is public or a member of ``owner``."""

    def link(match: re.Match[str]) -> str:
        name = match[1].removeprefix("aiompi.")
        value = getattr(aiompi, owner)
        while isinstance(value, type):
            if name in own_members(value):
                return f"[{match[0]}][aiompi.{value.__name__}.{name}]"
            value = public_base(value)
        return f"[{match[0]}][aiompi.{name}]" if name in aiompi.__all__ else match[0]

    if docstring := documented.docstring:
        docstring.value = re.sub(r"(?<![`\[])`([A-Za-z][\w.]*)`(?!`)", link, docstring.value)
