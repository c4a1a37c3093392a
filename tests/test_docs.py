"""The manual's links lead somewhere, its commands have their flags, and its tables are fresh."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from truestep.tools.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_files_and_headings(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not leads_somewhere(link)] == []


@every_page
def test_source_files_that_are_named_exist(page):
    folders = ("src", "native", "tests", "benchmarks", "examples", "docs")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([a-z0-9_/]+\.(?:py|cpp|h))`", prose(page))
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_page_is_linked_from_the_readme():
    readme = prose(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_is_what_the_declarations_give():
    tables = runpy.run_path(str(ROOT / "docs/tables.py"))
    written = tables["REFERENCE"].read_text()
    assert [part[1] for part in tables["PART"].findall(written)] == list(tables["PARTS"])
    assert tables["refreshed"](written).splitlines() == written.splitlines(), "run `make docs`"


def test_commands_have_the_flags_that_examples_give_them():
    root = typer.main.get_command(app)
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    examples = re.findall(r"^truestep ([^#\n]+)", text, re.MULTILINE)
    checked = 0
    for words in (example.split() for example in examples if example.split()[0] in root.commands):
        command = root.commands[words[0]]
        command = command.commands[words[1]] if hasattr(command, "commands") else command
        known = {
            flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)
        }
        assert {word for word in words if word.startswith("-")} <= known, words
        checked += 1
    assert checked > 20
