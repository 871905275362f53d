"""Run as a script, this rewrites the tables of docs/settings.md from the settings' own descriptions."""

import json
import re

from retlab.config.evaluation import AnalyzeSettings, EvaluateSettings, PredictSettings, SimilarSettings
from retlab.config.fit import FitSettings
from retlab.config.replication import StudySettings
from retlab.config.search import SearchSettings
from retlab.config.section import Section
from retlab.config.settings import PretrainSettings
from support import PROJECT

PAGE = PROJECT / "docs/settings.md"


def rows(schema, prefix=""):
    for name, field in schema.model_fields.items():
        if isinstance(field.default, Section):
            yield from rows(type(field.default), f"{prefix}{name}.")
        else:
            default = f"{field.default:.6g}" if isinstance(field.default, float) else json.dumps(field.default)
            shown = "unset" if field.default is None else f"`{default}`"
            yield f"| `{prefix}{name}` | {shown} | {field.description} |\n"


def current_page():
    sections = {"pretrain": PretrainSettings, "evaluate and embed": EvaluateSettings}
    header = "| Setting | Default | Meaning |\n|---|---|---|\n"
    tables = [f"## {title}\n\n{header}{''.join(rows(schema))}" for title, schema in sections.items()]
    own = (row for row in rows(AnalyzeSettings) if row.startswith("| `analysis."))
    tables += [f"## analyze\n\n{header}{''.join(own)}", f"## predict\n\n{header}{''.join(rows(PredictSettings))}"]
    own = (row for row in rows(FitSettings) if not row.startswith(("| `prepare.", "| `cluster.")))
    tables.append(f"## fit and validate\n\n{header}{''.join(own)}")
    tables.append(f"## similar\n\n{header}{''.join(row for row in rows(SimilarSettings) if '`neighbours`' in row)}")
    tables.append(f"## tune\n\n{header}{''.join(rows(SearchSettings, 'search.'))}")
    tables.append(f"## replicate\n\n{header}{''.join(rows(StudySettings, 'study.'))}")
    return PAGE.read_text().split("## pretrain\n")[0] + "\n".join(tables)


def test_the_settings_page_is_current():
    assert PAGE.read_text() == current_page(), "run: .venv/bin/python tests/unit/test_docs.py"


def test_links_between_pages_lead_somewhere():
    for page in (PROJECT / "README.md", *PROJECT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
