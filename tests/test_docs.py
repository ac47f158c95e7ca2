"""The manual against the code: signatures, attributes, links, source paths and command-line options."""

import dataclasses
import inspect
import pkgutil
import re
from pathlib import Path

import click
import pytest

import hrvrl_fast
from hrvrl_fast.cli import main

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("hrvrl_fast/weights/*/README.md")])
CODE_BLOCK = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
SIGNATURE = re.compile(r"^(hrvrl_fast[\w.]+)(\(.*?\))$", re.MULTILINE | re.DOTALL)
API_SECTIONS = re.split(r"^(?=##+ )", (ROOT / "docs/api.md").read_text("utf-8"), flags=re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def format_signature(target):
    """Format the parameters of `target` without annotations, with `...` for a default that is not a literal."""
    parts = []
    for name, parameter in inspect.signature(target).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.default is parameter.empty:
            parts += [name] * (name != "self")
        elif isinstance(parameter.default, str | int | float | tuple | None):
            parts.append(f"{name}={parameter.default!r}".replace("'", '"'))
        else:
            parts.append(f"{name}=...")
    return f"({', '.join(parts)})"


def get_table_names(section, heading):
    """Return the names in the first column of the tables in `section` whose first heading is `heading`."""
    tables = re.findall(rf"^\| {heading} \|.*\n((?:\|.*\n)+)", section, re.MULTILINE)
    return {name for row in "".join(tables).splitlines() for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def iterate_signatures():
    """Yield each documented name, its signature, its section, and the parameters shared in its parent section."""
    shared_parameters = set()
    for section in API_SECTIONS:
        if section.startswith("## "):
            shared_parameters = get_table_names(section, "Shared parameter")
        for name, signature in SIGNATURE.findall(section):
            yield pytest.param(name, " ".join(signature.split()), section, shared_parameters, id=name)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(("name", "signature", "section", "shared_parameters"), list(iterate_signatures()))
def test_documented_signature_matches_code(name, signature, section, shared_parameters):
    target = pkgutil.resolve_name(name)
    assert signature == format_signature(target)
    parameters = set(inspect.signature(target).parameters) - {"self"}
    assert get_table_names(section, "Parameter") <= parameters
    assert not parameters - shared_parameters - set(re.findall(r"`(\w+)`", section)), "undescribed parameters"


def test_documented_attributes_exist():
    sections = [section for section in API_SECTIONS if get_table_names(section, "Attribute")]
    assert sections
    for section in sections:
        target = pkgutil.resolve_name(re.search(r"hrvrl_fast[\w.]*\w", section)[0])
        fields = {field.name for field in dataclasses.fields(target)}
        assert not get_table_names(section, "Attribute") - fields - set(dir(target)), target


@pytest.mark.parametrize("name", ["Prediction", "Embedding", "Explanation", "Segmentation"])
def test_every_key_of_a_result_is_documented(name):
    keys = set(getattr(hrvrl_fast, name)().to_dict()) - {"image"}
    assert not keys - get_table_names("".join(API_SECTIONS), "Attribute")


def test_root_exports_are_documented():
    assert not set(hrvrl_fast.__all__) - set(re.findall(r"hrvrl_fast\.(\w+)", "".join(API_SECTIONS)))


@each_page
def test_dotted_names_exist(page):
    if page.name != "CHANGELOG.md":  # which also names removed modules
        text = page.read_text("utf-8")
        names = re.findall(r"\bhrvrl_fast(?:\.\w+)+", text)
        for module, imported in re.findall(r"^from (hrvrl_fast\S*) import (.*)", text, re.MULTILINE):
            names += [f"{module}.{name}" for name in imported.split(", ")]
        assert all(pkgutil.resolve_name(name) is not None for name in names)


@each_page
def test_relative_links_and_anchors_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE_BLOCK.sub("", page.read_text("utf-8"))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link


@each_page
def test_named_source_files_exist(page):
    """A page may name a file by any suffix of its path, such as `plan.py` or `runtime/plan.py`."""
    directories = ("hrvrl_fast", "bench", "tools", "tests", "kernels", "docs")
    paths = [path.as_posix() for name in directories for path in (ROOT / name).rglob("*.*")]
    paths += [path.as_posix() for path in ROOT.glob("*.*")]
    text = page.read_text("utf-8")
    names = re.findall(r"(?<![\w/.*])\w[\w/-]*\.(?:py|sh|cuh?)\b", text)
    names += [f"{module.replace('.', '/')}.py" for module in re.findall(r"python -m ((?:bench|tools)(?:\.\w+)+)", text)]
    assert not [name for name in names if not any(path.endswith(f"/{name}") for path in paths)]


@each_page
def test_example_commands_use_existing_options(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    for line in re.findall(r"^hrvrl-fast ([^#\n]*)", "\n".join(CODE_BLOCK.findall(text)), re.MULTILINE):
        command, words = main, line.split()
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        options = {name for parameter in command.params for name in parameter.opts + parameter.secondary_opts}
        assert not {word for word in words if word.startswith("-")} - options, line


def iterate_options(command):
    """Yield the spellings of each option of `command` and of its subcommands."""
    yield from (
        parameter.opts + parameter.secondary_opts for parameter in command.params if isinstance(parameter, click.Option)
    )
    for subcommand in getattr(command, "commands", {}).values():
        yield from iterate_options(subcommand)


def test_every_option_is_documented():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    documented = {"--version", *re.findall(r"(?<![\w-])--?[a-z][\w-]*", text)}
    assert not [spellings for spellings in iterate_options(main) if documented.isdisjoint(spellings)]


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [
        page for page in PAGES if page != ROOT / "README.md" and f"({page.relative_to(ROOT).as_posix()})" not in readme
    ]
