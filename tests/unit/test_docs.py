"""Run as a script, this rewrites the tables of docs/settings.md from the settings' own descriptions."""

import json
import re
from collections import defaultdict

from retlab.commands.preamble import SETTINGS
from retlab.config.replication import StudySettings
from retlab.config.search import SearchSettings
from retlab.config.section import Section
from retlab.config.settings import PretrainSettings
from support import PROJECT

PAGE = PROJECT / "docs/settings.md"
COMMANDS = ("embed", "evaluate", "analyze", "similar", "lesions", "validate", "fit", "predict")


def rows(schema, prefix=""):
    """Each setting's key, and its line in a table."""
    for name, field in schema.model_fields.items():
        key = prefix + name
        if isinstance(field.default, Section):
            yield from rows(type(field.default), f"{key}.")
        else:
            meaning = " ".join(field.description.split())
            yield key, f"`{key}` | {shown(field.default)} | {meaning}\n"


def shown(default):
    if default is None:
        return "unset"
    if isinstance(default, float):
        return f"`{default:.6g}`"
    if isinstance(default, (list, tuple)) and default:
        return "`" + ",".join(shown(item).strip("`") for item in default) + "`"  # as --set takes it
    return f"`{default}`" if isinstance(default, str) else f"`{json.dumps(default)}`"


def section(command, lines, described):
    """A command's table. `described` gives the command under which a line stands already, and those are only named."""
    own = [line for line in lines.values() if line not in described]
    own_groups = {group_of(key) for key, line in lines.items() if line not in described}
    shared = defaultdict(dict)  # by command, its keys in order
    for key, line in lines.items():
        if line in described:
            shared[described[line]][key if group_of(key) in own_groups else group_of(key)] = None
    parts = [f"## {command}\n"]
    if shared:
        sentences = [f"As for {other}: {', '.join(f'`{key}`' for key in keys)}." for other, keys in shared.items()]
        parts.append(" ".join(sentences) + "\n")
    if own:
        parts.append("Setting | Default | Meaning\n---|---|---\n" + "".join(own))
    return "\n".join(parts)


def group_of(key):
    """`prepare.` for `prepare.long_side`. The `tracking.` group differs between commands."""
    group, dot, _ = key.partition(".")
    return key if group == "tracking" else group + dot


def current_page():
    tables = {"pretrain": rows(PretrainSettings), "tune": rows(SearchSettings, "search.")}
    tables |= {command: rows(SETTINGS[command]) for command in COMMANDS}
    tables["replicate"] = rows(StudySettings, "study.")
    sections, described = [], {}
    for command, table in tables.items():
        lines = dict(table)
        sections.append(section(command, lines, described))
        described = dict.fromkeys(lines.values(), command) | described
    return PAGE.read_text().split("## pretrain\n")[0] + "\n".join(sections)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_settings_page_is_current():
    assert PAGE.read_text() == current_page(), "run: .venv/bin/python tests/unit/test_docs.py"


def test_links_lead_to_a_page_and_a_heading():
    broken = []
    for page in (PROJECT / "README.md", PROJECT / "CHANGELOG.md", *PROJECT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {file}#{anchor}")
    assert not broken


if __name__ == "__main__":
    PAGE.write_text(current_page())
