"""A clinic's habits: spellings, a column for each eye, several graders and several visits."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import cohen_kappa_score

from retlab.data.labels.graders import agreements, majority_labels
from retlab.data.labels.values import Column, to_task
from retlab.data.labels.visits import read_visits
from retlab.errors import UserError
from support.datasets import by_path, labelling_of, touch

SIX = "a.jpg b.jpg c.jpg d.jpg e.jpg f.jpg"
SPELLINGS = ["image,dr", "a,No DR", "b,Normal", "c,nil", "d,Mod NPDR", "e,Moderate NPDR", "f,No DR"]
EYES = {"right_labels": ("OD grade",), "left_labels": ("OS grade",)}


@pytest.fixture
def map_of(tmp_path):
    def write(*rows):
        (tmp_path / "map.csv").write_text("\n".join(["column,value,becomes", *rows]))
        return (str(tmp_path / "map.csv"),)

    return write


def test_spellings_are_listed_and_reported_and_the_list_changes_nothing(labelled, map_of):
    labelling = labelled(SIX, SPELLINGS)
    counts = {"Mod NPDR": 1, "Moderate NPDR": 1, "nil": 1, "No DR": 2, "Normal": 1}
    assert labelling.values == [("dr", value, value, count) for value, count in counts.items()]
    (problem,) = labelling.problems
    assert problem.problem == "spellings"
    assert "'No DR' and 'Normal'" in problem.detail
    unchanged = map_of(*(",".join(value[:3]) for value in labelling.values))
    assert labelled(SIX, SPELLINGS, maps=unchanged).columns == labelling.columns


@pytest.mark.parametrize(
    ("classes", "is_doubted"),
    [("Mod_NPDR Moderate_NPDR PDR", True), ("normal mild_NPDR moderate_NPDR PDR NPDR", False), ("I II III", False)],
)
def test_an_abbreviation_is_doubted_and_a_scale_is_not(labelled, classes, is_doubted):
    rows = map(",".join, zip("abcdef", classes.split(), strict=False))
    assert bool(labelled(SIX, ["image,dr", *rows]).problems) == is_doubted


def test_a_map_joins_spellings_and_an_empty_becomes_is_missing(labelled, map_of):
    maps = map_of("DR,no dr,0", "dr,Normal,0.0", "dr,nil,", "dr,Mod NPDR,2", "dr,Moderate NPDR,2", "dr,1-Feb,1")
    labelling = labelled(SIX, SPELLINGS, maps=maps)
    assert labelling.columns["dr"] == [0, 0, None, 2, 2, 0]
    assert ("dr", "nil", "", 1) in labelling.values
    assert "--map has values of 'dr' that weren't met: 1-Feb." in labelling.notes


def test_a_map_applies_to_class_folders(tmp_path, map_of):
    photographs = touch(tmp_path / "photos", *(f"{name}/{n}.jpg" for name in ("dr", "nil", "ok") for n in range(3)))
    labelling = labelling_of(photographs, maps=map_of("label,nil,normal", "label,ok,normal"))
    assert labelling.columns["label"] == ["dr"] * 3 + ["normal"] * 6


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["dr,nil,0", "dr,nil,1"], "row 3: 'nil' becomes both"),
        (["grade,nil,0"], "column 'grade', which your tables don't have"),
        ([",nil,0"], "of which column"),
        ([f"dr,{row[2:]}," for row in SPELLINGS[1:]], "leaves 'dr' with no value"),
    ],
)
def test_a_faulty_map_is_refused(labelled, map_of, rows, message):
    with pytest.raises(UserError, match=message):
        labelled(SIX, SPELLINGS, maps=map_of(*rows))


NAMINGS = [
    "{p}_{OD}",
    "{p:03}{OD}",
    "P{p:04}-{R}",
    "{RE}_{p:03}",
    "{R}{p}",
    "Patient {p} {right} eye (2)",
    "pt{p}_{right}Eye_1",
    "{p:03}/{OD}_2",
    "{p}/{right}/IMG_0001",
    "{right}/{p}",
    "OD and OS/{p}_{R}",
    "2/{p}_{OD}_1",
    "site 1/2021/{p}.{RE}",
    "02-01-2021_{p}_{OD}",
    "{p}_R_Smith_{OD}",
    "RET{p:03}{OD}",
]
SIDES = [{"OD": "OD", "R": "r", "RE": "RE", "right": "Right"}, {"OD": "os", "R": "L", "RE": "le", "right": "LEFT"}]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_row_for_each_patient_finds_both_eyes_and_never_a_strangers(tmp_path, naming):
    paths = [f"{naming.format(p=patient, **side)}.JPG" for patient in (1, 2, 3, 12, 99) for side in SIDES]
    (tmp_path / "t.csv").write_text("MRN,OD grade,OS grade\n1,0,1\n002,2,3\n3.0,4,\n12,1,0\n13,2,")
    labelling = labelling_of(touch(tmp_path / "photos", *paths), tmp_path / "t.csv", **EYES)
    assert [by_path(labelling, "grade")[path] for path in paths] == [0, 1, 2, 3, 4, None, 1, 0, None, None]
    assert [by_path(labelling, "eye")[path] for path in paths[:8]] == ["right", "left"] * 4
    assert [problem.detail for problem in labelling.problems] == [
        "t.csv, row 6 has no photograph of the right eye of patient '13'"
    ]


def test_ids_with_letters_match_with_or_without_them_but_not_with_others(labelled):
    photographs = "P-007_OD.jpg p7os.png 008_R.jpg C-008_L.jpg P8b_L.jpg P80_L.jpg"
    table = ["patient,OD grade,OS grade", "P007,0,1", "P008,2,3"]
    labelling = labelled(photographs, table, labels=("dr:ordinal",), **EYES)
    assert [by_path(labelling, "dr")[path] for path in photographs.split()] == [0, 1, 2, None, None, None]


def test_a_row_for_each_eye_needs_no_file_names_either(labelled):
    labelling = labelled("7_L.jpg 7_R.jpg 8_R.jpg", "patient,eye,dr 7,OD,0 7,Left,1 8,RE,2")
    assert labelling.columns["dr"] == [1, 0, 2]


@pytest.mark.parametrize(
    ("photographs", "options", "message"),
    [
        ("a.jpg b.jpg", {}, "No row fits a photograph.*right eye of patient '1'"),
        ("1_2_OD.jpg 2_1_OD.jpg", {}, "which part of .* is the patient's ID"),
        ("IMG_1_OD.jpg IMG_2_OS.jpg", {}, "which part of .* is the patient's ID"),
        ("1_OD.jpg", {"left_labels": ()}, "needs a --left-label"),
        ("1_OD.jpg", {"left_labels": ("OS grades",)}, "--left-label.*Did you mean 'OS grade'"),
        ("1_OD.jpg", {"patient": "who"}, "--patient: there is no column 'who'"),
    ],
)
def test_rows_that_cannot_be_matched_for_sure_are_refused(labelled, photographs, options, message):
    with pytest.raises(UserError, match=message):
        labelled(photographs, ["patient,OD grade,OS grade", "1,0,1", "2,2,3"], **EYES | options)


def test_a_pattern_says_where_the_id_stands(labelled):
    table = ["patient,OD grade,OS grade", "1,0,1", "2,2,3"]
    labelling = labelled("1_2_OD.jpg 2_1_OD.jpg", table, patient_pattern=r"_(\d)_", **EYES)
    assert (labelling.columns["grade"], labelling.columns["patient"]) == ([2, 0], ["2", "1"])


def visits_of(*cells, paths=()):
    return read_visits(Column("visit", list(cells), str), paths)


def test_every_usual_spelling_of_a_date_or_a_number_is_one_visit():
    dates = "2021-03-14|2021-03-14 10:30:00|2021/3/14|20210314|14/03/2021|14.3.21|3/14/21|14-Mar-21|14Mar2021|44269"
    dates += "|14th March 2021|Sunday, March 14, 2021|2021年3月14日|14032021"
    assert set(visits_of(*dates.split("|"))) == {"2021-03-14"}
    assert set(visits_of("2", "02", "2.0", "V2", "visit 2", "2nd visit")) == {"2"}
    assert visits_of("Month 12", "month-12", "Month 12", "n/a") == ["Month 12"] * 3 + [None]


def test_the_order_of_day_and_month_is_the_columns_or_the_file_names():
    assert visits_of("03/04/2021", "13/04/2021")[0] == "2021-04-03"
    assert visits_of("03/04/2021", "04/13/2021")[0] == "2021-03-04"
    assert visits_of("03/04/2021", "2021-03-04")[0] == "2021-03-04"
    assert visits_of("03/04/2021", paths=["7_20210304_OD.jpg"]) == ["2021-03-04"]
    with pytest.raises(UserError, match=r"'03/04/2021'.*day or the month first"):
        visits_of("03/04/2021", "13/04/2021", "04/13/2021")
    with pytest.raises(UserError, match="isn't a date"):
        visits_of("31/02/2021")


@pytest.mark.parametrize(
    ("naming", "in_paths", "in_table"),
    [
        ("{p}_{v}_OD", "20200301 20210314 20220101", "1/3/2020 14/3/2021"),
        ("{v}/{p}_OD", "2020/03/01 2021/03/14 2022/01/01", "01-Mar-20 2021-03-14"),
        ("{p}_OD_{v}", "01-03-2020 14-03-2021 01-01-2022", "2020-03-01 2021-03-14"),
        ("{v}/{p}/OD", "2020 2021 2022", "2020-03-01 2021-03-14"),
        ("{p}_{v}_OD_2", "V1 v2 visit3", "1 2"),
        ("{v}/{p}_OD", "Visit1 Visit2 Visit3", "V1 V2"),
        ("{v}/{p}/OD", "baseline month_12 V9", "Baseline Month12"),
    ],
)
def test_each_visit_gets_its_own_label(labelled, naming, in_paths, in_table):
    paths = [f"{naming.format(p=patient, v=visit)}.jpg" for patient in (7, 12) for visit in in_paths.split()]
    first, second = in_table.split()
    table = ["patient,when,OD grade,OS grade", f"7,{first},0,", f"7,{second},1,", f"12,{second},2,"]
    labelling = labelled(" ".join(paths), table, visit="when", **EYES)
    assert [by_path(labelling, "grade")[path] for path in paths] == [0, 1, None, None, 2, None]
    assert [by_path(labelling, "patient")[path] for path in paths] == ["7"] * 3 + ["12"] * 3
    assert len(set(labelling.columns["visit"]) - {None}) == 2


def test_a_path_must_name_the_visit_only_of_a_patient_with_several(labelled):
    table = ["patient,visit,OD grade,OS grade", "7,1,0,", "7,2,1,", "8,2,2,"]
    assert labelled("7_V1_OD.jpg 8_OD.jpg", table, visit="visit", **EYES).columns["visit"] == ["1", "2"]
    with pytest.raises(UserError, match=r"7_OD\.jpg could be of any of its patient's visits: 1, 2"):
        labelled("7_OD.jpg", table, home="others", visit="visit", **EYES)


def test_a_visit_tells_apart_files_of_one_name(labelled):
    labelling = labelled("2020/a.jpg 2021/a.jpg", "image,seen,dr a,14.3.2021,1 a,1.3.2020,0", visit="seen")
    assert (labelling.columns["visit"], labelling.columns["dr"]) == (["2020-03-01", "2021-03-14"], [0, 1])


@pytest.mark.parametrize(
    ("votes", "label"),
    [
        ([0, 2, 0], 0),
        ([1, None, 2], 2),
        ([4, 0, 1], 1),
        ([0.25, 0.75], 0.5),
        (["normal", "normal", "glaucoma"], "normal"),
        (["normal", "glaucoma", "ungradable"], "glaucoma"),
        ([None, None], None),
    ],
)
def test_the_majority_and_its_ties_ignore_the_graders_order(votes, label):
    for ordered in (votes, votes[::-1]):
        assert majority_labels([[vote] for vote in ordered])[0] == [label]


def test_a_tie_between_diseases_goes_to_the_rarer():
    assert majority_labels([["mild", "mild"], ["mild", "severe"]]) == (["mild", "severe"], [1])


def test_graders_are_kept_and_a_disputed_photograph_keeps_a_label(labelled):
    rows = "image,by,dr a,Dr.Lee,0 a,Bo,0 a,Cy,1 b,dr-lee,1 b,Bo,2 c,Dr.Lee,3 c,Dr.Lee,4 c,Bo,2"
    labelling = labelled("a.jpg b.jpg c.jpg d.jpg", rows, grader="by")
    assert labelling.columns["dr"] == [0, 2, 2, None]
    assert labelling.graders == {
        "Bo": {"dr": [0, 2, 2, None]},
        "Cy": {"dr": [1, None, None, None]},
        "Dr.Lee": {"dr": [0, 1, None, None]},
    }
    assert [problem[:2] for problem in labelling.problems] == [
        ("c.jpg", "conflicting-labels"),
        ("b.jpg", "no-majority"),
    ]


@pytest.mark.parametrize(("row", "message"), [(",1,Bo,1,1", "no photograph or patient"), ("7,,Bo,1,1", "no visit")])
def test_a_graders_row_that_leaves_a_repeat_blank_is_refused(labelled, row, message):
    table = ["patient,visit,by,OD grade,OS grade", "7,1,Ann,0,0", row]
    with pytest.raises(UserError, match=f"row 3.*{message}"):
        labelled("7_V1_OD.jpg", table, visit="visit", grader="by", **EYES)


def test_lists_of_findings_are_voted_on_one_by_one(labelled):
    rows = "image,by,f a,1,x;y a,2,x a,3,x;z b,1,y b,2,y;z b,3,z"
    columns = labelled("a.jpg b.jpg", rows, grader="by", labels=("f:multilabel",)).columns
    assert [columns[f"f:{label}"] for label in "xyz"] == [[1, 0], [0, 1], [0, 1]]


def test_agreement_is_scikit_learns():
    random = np.random.default_rng(0)
    truth = random.integers(5, size=200)
    grades = {name: (truth + random.integers(-1, 2, 200)).clip(0, 4) for name in ("Ann", "Bo")}
    words = {name: np.array(list("vwxyz"))[own] for name, own in grades.items()}
    skipped = {"Ann": np.arange(200) < 20, "Bo": np.arange(200) >= 190}
    graders = {
        name: pa.table({"grade": pa.array(grades[name], mask=mask), "word": pa.array(words[name], mask=mask)})
        for name, mask in skipped.items()
    }
    by_grade, by_word = agreements(
        graders, [to_task(name, graders["Ann"][name].to_pylist())[0] for name in ("grade", "word")]
    )
    first, second = grades["Ann"][20:190], grades["Bo"][20:190]
    assert by_grade[:5] == ("grade", "Ann", "Bo", 170, np.mean(first == second))
    assert by_grade.kappa == by_word.kappa == pytest.approx(cohen_kappa_score(first, second))
    assert by_grade.quadratic_kappa == pytest.approx(cohen_kappa_score(first, second, weights="quadratic"))
    assert by_word.quadratic_kappa is None
