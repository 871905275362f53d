"""The command line. Each command declares its flags, which are the arguments of retlab's function of that name."""

import contextlib
import errno
import functools
import gc
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import retlab
from retlab.errors import RetlabError
from retlab.reports.terminal import aligned, never_silent, plain, say, warn

app = typer.Typer(
    help="Pre-train and evaluate encoders for fundus photographs. For research, not for diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

INTERRUPTED = 130  # the exit status


def command(declaration: Callable[..., None]) -> None:
    """Add a command that checks the flags of this declaration, hands them to its function, and prints the result."""

    @app.command()
    @functools.wraps(declaration)
    def run(**flags: Any) -> None:
        from retlab.commands.preamble import check_arguments  # `--help` needs none of its imports

        arguments = {name: value for name, value in flags.items() if value is not None and value is not False}
        check_arguments(declaration.__name__, arguments)
        result = getattr(retlab, declaration.__name__)(**arguments)
        print(plain(str(result)))
        if not getattr(result, "passed", True):  # `doctor` found a fault
            raise typer.Exit(1)


def option(metavar: str, help: str, **limits: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **limits)


def argument(help: str) -> Any:
    return typer.Argument(help=help)


ENCODER = (
    "A name from `retlab encoders`, a run folder, timm:NAME, open_clip:MODEL/TAG, NAME@PATH or your own module:Class."
)
RECIPES = (
    "small, base, views, demo, demo-views, small-vit, base-vit, tiny-retmae, tiny-mae, careful, paper, paper-aux, mae "
    "or a YAML file. Default: small with --data, else demo-views. Repeat it to layer a file over a recipe."
)
PROTOCOLS = (
    "probe (default), few-shot, knn, attentive, finetune, zero-shot, clip-adapter, tip-adapter, tip-adapter-f, "
    "fundus-adapter, prompt-tuning, segment or module:Class. Repeats."
)
SPACES = "A YAML file, or hmi_weight, terms, loss_weights, loss_weights_tpe, ablation, data_efficiency or filter."
TASK = "A task, or a rule such as 'grade>=2' or 'diagnosis in A,B'."
MATCHING_TASK = (
    "The label, or a rule such as 'grade>0', that matches the model's task in the new data. Default: the task of the "
    "same name. Repeats: each dataset takes the first that it has."
)

Text = str | None
Texts = list[str] | None
Data = Annotated[str, option("FOLDER", "A folder of photographs, or a prepared dataset.")]
SeveralData = Annotated[Texts, option("FOLDER", "A folder of photographs, or a prepared dataset. Repeats.")]
LabelledData = Annotated[list[str], option("FOLDER", "A dataset, or a folder in a known layout. Repeats.")]
External = Annotated[Texts, option("FOLDER", "Data that is only tested. Repeats.")]
Photos = Annotated[list[str], argument("Photographs, or folders of them.")]
Model = Annotated[str, argument("What `retlab fit` wrote, or a folder from an evaluation's models/.")]
MovedEncoder = Annotated[Text, option("NAME@PATH", "Where a model's encoder is, if it can't be found by name.")]
Recipe = Annotated[Texts, option("NAME|FILE", RECIPES)]
Tasks = Annotated[Texts, option("NAME", f"{TASK} Default: all. Repeats.")]
Out = Annotated[str, option("FOLDER", "The folder to write.")]
Set = Annotated[Texts, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeats.")]


@command
def prepare(
    photos: Annotated[str, argument("A folder of photographs.")],
    out: Annotated[str, option("DATASET", "The folder to write.")],
    labels: Annotated[Texts, option("TABLE", "A table of labels. Repeats.")] = None,
    label: Annotated[Texts, option("COLUMN[:KIND]", "A column to predict. Repeats.")] = None,
    right_label: Annotated[Texts, option("COLUMN", "The right eye's label, where a row is a patient. Repeats.")] = None,
    left_label: Annotated[Texts, option("COLUMN", "The left eye's. --label NAME then names the task.")] = None,
    map: Annotated[Text, option("FILE", "Joins spellings: a dataset's values.csv, with `becomes` filled in.")] = None,
    patient: Annotated[Text, option("COLUMN", "The column of patient IDs.")] = None,
    grader: Annotated[Text, option("COLUMN", "The column of graders. The majority's label is taken.")] = None,
    visit: Annotated[Text, option("COLUMN", "The column of visits, as dates or numbers.")] = None,
    image_column: Annotated[Text, option("COLUMN", "The column of file names.")] = None,
    split_column: Annotated[Text, option("COLUMN", "The column of train, val, test.")] = None,
    keep: Annotated[Texts, option("COLUMN", "Keep this for subgroups and covariates. Repeats.")] = None,
    missing: Annotated[Texts, option("TEXT", "This means no label. Repeats.")] = None,
    masks: Annotated[Text, option("FOLDER", "Vessel or lesion masks. It may be the photographs' own folder.")] = None,
    mask_background: Annotated[Text, option("VALUE", "The masks' unmarked grey or colour, as 255 or ff0000.")] = None,
    masks_drawn_on: Annotated[Text, option("stored|upright", "Whether masks ignore the EXIF rotation.")] = None,
    layout: Annotated[Text, option("NAME", "A layout, if not the one recognised.")] = None,
    positive: Annotated[Texts, option("[TASK=]CLASS", "The positive one of two classes. Repeats.")] = None,
    patient_pattern: Annotated[Text, option("REGEX", "Finds the patient in a path, as '(P\\d+)_' does.")] = None,
    overrides: Set = None,
) -> None:
    """Turn a folder of photographs and its labels into a dataset, and audit it."""


@command
def fit(
    data: Annotated[str, option("FOLDER", "A dataset, or a folder in a known layout.")],
    out: Out,
    task: Annotated[Text, option("NAME", f"{TASK} Default: the only one.")] = None,
    name: Annotated[Text, option("TEXT", "What the report calls the outcome.")] = None,
    covariate: Annotated[Texts, option("COLUMN", "A kept column, such as age, to compare with. Repeats.")] = None,
    encoder: Annotated[Texts, option("NAME", f"{ENCODER} Default: DINOv2-S with joined views. Repeats.")] = None,
    external: External = None,
    external_task: Annotated[Texts, option("NAME", MATCHING_TASK)] = None,
    overrides: Set = None,
) -> None:
    """Make one model for a task, test it, and write its report. The same command again resumes it."""


@command
def validate(
    model: Model,
    data: LabelledData,
    out: Out,
    task: Annotated[Texts, option("NAME", MATCHING_TASK)] = None,
    recalibrate: Annotated[
        bool, typer.Option("--recalibrate", help="Also write model/, with calibration and threshold from this cohort.")
    ] = False,
    encoder: MovedEncoder = None,
    overrides: Set = None,
) -> None:
    """Test a saved model on new cohorts."""


@command
def pretrain(
    recipe: Recipe = None,
    data: SeveralData = None,
    eval: Annotated[Texts, option("FOLDER", "Labelled data to probe during the run. Repeats.")] = None,
    out: Annotated[Text, option("RUN", "The folder to write. Default: one in runs/.")] = None,
    overrides: Set = None,
) -> None:
    """Adapt an encoder to your photographs, without labels. The same command again resumes it."""


@command
def lesions(data: SeveralData, out: Out, overrides: Set = None) -> None:
    """Train a small encoder to find synthetic lesions, planted in your photographs. It needs no labels."""


@command
def doctor(
    recipe: Recipe = None,
    data: SeveralData = None,
    out: Annotated[Text, option("RUN", "The folder that the run would write.")] = None,
    overrides: Set = None,
) -> None:
    """Check that a run would work here, and estimate its time and memory."""


@command
def embed(
    encoder: Annotated[str, option("NAME", ENCODER)],
    data: Data,
    out: Annotated[str, option("FILE.parquet", "The file to write.")],
    overrides: Set = None,
) -> None:
    """Write each photograph's features."""


@command
def evaluate(
    encoder: Annotated[list[str], option("NAME", f"{ENCODER} Repeats.")],
    data: LabelledData,
    out: Out,
    task: Tasks = None,
    external: External = None,
    protocol: Annotated[Texts, option("NAME", PROTOCOLS)] = None,
    overrides: Set = None,
) -> None:
    """Compare encoders on labelled data. The same command again resumes it."""


@command
def similar(
    photos: Photos,
    data: Annotated[str, option("FOLDER", "The photographs, or the prepared dataset, to search.")],
    encoder: Annotated[str, option("NAME", ENCODER)],
    out: Out,
    overrides: Set = None,
) -> None:
    """Show the most alike photographs of other patients, with their labels."""


@command
def analyze(
    encoder: Annotated[list[str], option("NAME", f"A ViT. {ENCODER} Repeats.")],
    data: Data,
    out: Out,
    task: Tasks = None,
    reference: Annotated[Text, option("FOLDER", "Other images, with which to compare frequencies.")] = None,
    overrides: Set = None,
) -> None:
    """Show what ViTs make of high and low frequencies. The same command again resumes it."""


@command
def predict(
    model: Model,
    photos: Photos,
    out: Annotated[str, option("FILE.csv", "The table to write. A page, FILE-report.html, goes beside it.")],
    heatmaps: Annotated[bool, typer.Option("--heatmaps", help="Also draw where the evidence lies.")] = False,
    encoder: MovedEncoder = None,
    overrides: Set = None,
) -> None:
    """Run a fitted model on new photographs."""


@command
def export(
    source: Annotated[str, argument("An encoder, or a model of `fit` or `evaluate`.")],
    format: Annotated[str, option("timm|onnx", "timm's hub layout, or ONNX.")],
    out: Annotated[str, option("PATH", "The folder, or the .onnx file, to write.")],
    encoder: MovedEncoder = None,
) -> None:
    """Write an encoder or a model for use without retlab."""


@command
def tune(
    space: Annotated[str, argument(SPACES)],
    data: Annotated[list[str], option("FOLDER", "Photographs to pre-train on, or with masks. Repeats.")],
    out: Out,
    eval: Annotated[Texts, option("FOLDER", "Labelled data that ranks trials. Default: --data. Repeats.")] = None,
    trials: Annotated[int | None, option("N", "Trials in all.", min=1)] = None,
    recipe: Annotated[Text, option("NAME|FILE", "The recipe that trials change.")] = None,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Give a local Ray its dashboard.")] = False,
    overrides: Set = None,
) -> None:
    """Search over settings with Ray Tune. The same command again resumes it."""


@command
def replicate(
    data: Annotated[str, argument("A folder with a folder for each public data set: idrid, odir ...")],
    out: Out,
    part: Annotated[Texts, option("NAME", "data, study or tables. Default: all. Repeats.")] = None,
    encoder: Annotated[Texts, option("NAME[@PATH]", "A published encoder for the tables. Repeats.")] = None,
    overrides: Set = None,
) -> None:
    """Repeat retlab's study, and fill the papers' tables. The same command again resumes it."""


@app.command()
def encoders() -> None:
    """List the built-in encoders and their licences."""
    rows = [
        [name, entry.description, entry.licence, entry.repository or f"{name}@PATH, from {entry.page}"]
        for name, entry in retlab.list_encoders().items()
    ]
    print(aligned([["Name", "Model", "Licence", "Weights"], *rows]))
    print("Also: a run folder, timm:NAME, open_clip:MODEL/TAG, NAME@PATH for a local file, or your own module:Class.")


@app.command()
def benchmark(
    recipe: Annotated[str, option("NAME|FILE", "The recipe to time.")] = "careful",
    data: SeveralData = None,
    steps: Annotated[int, option("N", "Timed steps on each side, or the baseline's trials.", min=1)] = 24,
    work: Annotated[str, option("NAME", "all, or one row of docs/performance.md, such as embed.")] = "pretrain",
    overrides: Set = None,
) -> None:
    """Time retlab's work beside plain baselines. `--work all` gives the whole table."""
    retlab.benchmark(recipe, data or (), steps, work=work, overrides=overrides)


@app.command()
def ui(port: Annotated[int, option("N", "The port on 127.0.0.1.", min=1, max=65535)] = 5000) -> None:
    """Open MLflow's UI on the runs of the local store."""
    retlab.ui(port)


def _full_disk(error: BaseException | None) -> OSError | None:
    """The fault of a full disk, which a library may have wrapped in an error of its own."""
    if error is None or (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return error
    return _full_disk(getattr(error, "cause", None) or error.__cause__ or error.__context__)  # `cause` is Ray's


def main(*command: str) -> None:
    """Run the process's arguments, after `command` when a job script gives one."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as Ctrl-C: save, and stop what was started
    os.environ.setdefault("RAY_ENABLE_AUTO_CONNECT", "0")  # a late thread mustn't start a Ray with Ray's own defaults
    warnings.showwarning = lambda message, *_, **__: warn(str(message))  # without a line of code
    gc.set_threshold(100_000)  # at Python's 700, much of the time that torch and MLflow take to import is collection
    only_serves = "ui" in sys.argv[1:2]
    try:
        with contextlib.nullcontext() if only_serves else never_silent():
            app([*command, *sys.argv[1:]], prog_name="retlab")
    except RetlabError as error:
        say(f"Error: {error}", "red")
        sys.exit(error.exit_status)
    except SystemExit as stop:
        if stop.code == INTERRUPTED and not only_serves:
            say("Stopped. The same command goes on from what was saved.")
        raise
    except Exception as error:
        if (fault := _full_disk(error)) is None:
            raise
        say(f"Error: Can't write {fault.filename or 'a file'}: the disk is full. Free some space.", "red")
        sys.exit(RetlabError.exit_status)
    finally:
        gc.freeze()  # or Python spends most of a second at exit, collecting what torch and MLflow made
