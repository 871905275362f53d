"""Which of a binary task's two classes is the positive one: the disease, or the one that the user names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import replace

from retlab.data.labels.names import words
from retlab.data.problems import Problem
from retlab.data.tasks import GradeRule, Task
from retlab.errors import UserError, some_of

# All without accents or capitals, as `_plain` writes them.
HEALTHY = re.compile(
    r"normal(e|es|a|ny|ni)?|normaal|normaali|norma?|norml?|nl|nml|nrm|n|wnl|nad|ok|unremarkable|health(y)?|h|hc"
    r"|controls?|control[eo]s?|ctr?l|kontroll?e?n?|temoins?|neg(ati[vfe]+[oa]?)?|negatief|absent|none|nil|clear|clean"
    r"|benign|unaffected|good|gradable|low|l|gesund|unauffallig|gezond|saine?s?|san[oaie]s?|saudavel|sadio|saglikli"
    r"|frisk|zdrow[yae]|zdrav[ya]|sehat|норма|здоров\w*|φυσιολογικ\w*|正常\w?|健康|健常|対照|对照|정상|طبيعي|سليم|سالم"
)
NEUTRAL = re.compile(r"fundus|retinae?|eyes?|images?|subjects?|patients?|group|class|exam|findings?|within|limits")
SUBTYPE = r"proli|exud|neovas|arteri|isch|cent|myd"  # after `non`, these name a form of a disease
NEGATION = (
    rf"non?(?! ?({SUBTYPE}))|not|none|without|w o|kein\w*|nicht|nein|ohne|sin|sem|nao"
    r"|sans|pas|aucune?|senza|nessuna?|geen|niet|nee|nej|ingen|ikke|ei|nie|brak|bez|yok|hayir|tidak|не|нет|без|لا"
)
DENIAL = re.compile(
    rf"\b({NEGATION})\b|\b(neg|negativ\w*|absent|absence|free|false|excluded|ruled out)\b|- ?(ve)?\)?$"
    r"|^[!~¬无無非未不否]|(なし|無し|阴性|陰性|없음|음성)$"
)
DISEASE = re.compile(
    r"gl[ao]u?[ck]om|[ck]atar+a[ckt]|retinopat|diabet|ma[ck]ul|myop|miop|drusen|edem|o[ck]+lus|hypertens|degenera"
    r"|lesion|ha?emorr|exuda|prolifera|abnorm|patholog|diseas|sick|malad|enferm|krank|doen|malign|refer|suspect"
    r"|positi|青光眼|緑内障|白内障|病|глауком|катаракт|патолог"
    r"|\b(n?p?dr|ar?md|dm[ael]+|[bc]?rvo|rop|poag|ntg|gon|ill|cases?|present|pos|yes|high|poor|bad)\b"
)
BARE = re.compile(r"[-+]?[\d.]*|yes|no|true|false|pos(itive)?|neg(ative)?|present|absent")
NO_ORDER = re.compile(r".?|(fe)?male|(wo)?m[ae]n|left|right|o[ds]")


def diseased_one(first: str, second: str) -> str | None:
    """The class that stands for the disease, or None where the two names don't tell."""
    a, b = _plain(first), _plain(second)
    for healthy in (
        (_is_healthy(a), _is_healthy(b)),
        (_denies(a, b), _denies(b, a)),
        (not DISEASE.search(a), not DISEASE.search(b)),
    ):
        if healthy[0] != healthy[1]:
            return second if healthy[0] else first
        if all(healthy):
            break
    return None


def _may_hide_a_healthy_class(first: str, second: str) -> bool:
    """False for two diseases, two sexes, or names that differ in one letter or in a number."""
    a, b = _plain(first), _plain(second)
    diseases = [{found[0] for found in DISEASE.finditer(name)} for name in (a, b)]
    if all(diseases) and not diseases[0] & diseases[1]:
        return False
    return not all(NO_ORDER.fullmatch(word) for word in set(words(a)) ^ set(words(b)))


def with_positive(task: Task, name: str) -> Task:
    return task if task.classes[1] == name else replace(task, values=task.values[::-1], classes=task.classes[::-1])


def has_bare_classes(task: Task) -> bool:
    """Whether its classes, such as 0 and 1 or `absent` and `present`, take their meaning from the column's name."""
    return all(BARE.fullmatch(name.casefold()) for name in task.classes)


def is_turned(task: Task) -> bool:
    """Whether a binary task's positive class is the lower number or the healthy word, as only `--positive` makes it."""
    if task.values and not isinstance(task.values[0], str):
        return bool(task.values[0] > task.values[1])
    return diseased_one(*task.classes) == task.classes[0]


def names_health(column: str) -> bool:
    """As `healthy`, `is_normal` and `no_dr` do."""
    name = _plain(column).removeprefix("is ")
    return (len(name) > 2 and _is_healthy(name)) or (_denies(name, "") and bool(DISEASE.search(name)))


def is_healthy_class(name: str) -> bool:
    """As `normal`, `nil` and `No DR` are."""
    return _is_healthy(_plain(name)) or _denies(_plain(name), "")


def positive_is_healthy(task: Task) -> bool:
    """As it is for 1 in a column `healthy`, for `--positive normal`, and for the rules `grade=0` and `grade<2`."""
    if has_bare_classes(task):
        return names_health(task.columns[0]) and not is_turned(task)
    if isinstance(task, GradeRule):
        takes_the_lowest = "<" in task.classes[1] or str(task.grades[0]) in task.classes[1].split(" or ")
        return takes_the_lowest != names_health(task.columns[0])
    return is_turned(task)


def settle_positives(
    tasks: Sequence[Task], asked: Sequence[str], must_know: Collection[str], skip: Collection[str]
) -> tuple[list[Task], list[Problem]]:
    """Apply `--positive`. A task whose names don't tell is a problem, or an error if it is one of `must_know`."""
    settled, doubts, unused = [], [], set(asked)
    for task in tasks:
        named = _named_classes(task, asked) if task.kind == "binary" else {}
        unused -= named.keys()
        if len(set(named.values())) > 1:
            raise UserError(f"--positive names both classes of '{task.name}'. Give one, as TASK=CLASS.")
        if named:
            task = with_positive(task, named.popitem()[1])
        elif task.kind == "binary" and task.name not in skip and not diseased_one(*task.classes):
            first, second = task.classes
            doubt = f"The names '{first}' and '{second}' in '{task.name}' don't tell which is the positive class."
            if task.name in must_know and _may_hide_a_healthy_class(first, second):
                raise UserError(f"{doubt} Name the disease with --positive, as in --positive '{task.name}={second}'.")
            doubts.append(Problem("", "positive-class", f"{doubt} It is '{second}' unless --positive names the other."))
        elif task.values == (0, 1) and names_health(task.name):
            doubt = f"In '{task.name}', 1 is positive, and seems to mean healthy. --positive '{task.name}=0' turns it."
            doubts.append(Problem("", "positive-class", doubt))
        settled.append(task)
    if unused:
        choices = some_of(f"{task.name}={name}" for task in tasks if task.kind == "binary" for name in task.classes)
        raise UserError(f"--positive {min(unused)}: no binary task has that class. They have: {choices or 'none'}.")
    return settled, doubts


def _named_classes(task: Task, asked: Sequence[str]) -> dict[str, str]:
    """The class that each CLASS or TASK=CLASS names, if it is one of this task's."""
    names = {name.casefold(): name for name in task.classes}
    names |= {"no": "0", "yes": "1"} if task.classes == ("0", "1") else {}
    texts = {text: text.casefold().removeprefix(f"{task.name.casefold()}=") for text in asked}
    return {text: names[said] for text, said in texts.items() if said in names}


def _plain(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[_/]|(?<=\w)-(?!ve)(?=\w)", " ", name).casefold().replace("ı", "i")
    unaccented = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", spaced))
    return unicodedata.normalize("NFC", unaccented)


def _is_healthy(name: str) -> bool:
    telling = [word for word in words(name) if not NEUTRAL.fullmatch(word)]
    return name == "0" or (bool(telling) and all(map(HEALTHY.fullmatch, telling)))


def _denies(name: str, other: str) -> bool:
    """As `no DR`, `DR-` or `nodr` do. `not healthy` doesn't, and neither does `non-proliferative DR`."""
    if DENIAL.search(name) and not _is_healthy(DENIAL.sub("", name)):
        return True
    joined, denied = name.replace(" ", ""), other.replace(" ", "")
    if joined in (f"n{denied}", f"un{denied}", f"{denied}neg"):
        return True
    rests = [joined.removeprefix(start) for start in ("no", "non", "not", "kein", "sin") if joined.startswith(start)]
    return any(rest == denied or (DISEASE.match(rest) and not re.match(SUBTYPE, rest)) for rest in rests)
