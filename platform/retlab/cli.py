"""The command line. It parses arguments and calls the function of the same name."""

import contextlib
import errno
import gc
import os
import signal
import sys
import warnings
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

INTERRUPTED = 130
ENCODER_HELP = (
    "A name from `retlab encoders`, a run folder, timm:NAME, open_clip:MODEL/TAG, NAME@PATH or your own module:Class."
)
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeats.")]
MovedEncoder = Annotated[
    str | None, typer.Option(metavar="NAME@PATH", help="Where a model's encoder is, if it can't be found by name.")
]
MODEL_HELP = "What `retlab fit` wrote, or a folder from an evaluation's models/."
MatchingTask = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="The label, or a rule such as 'grade>0', that matches the model's task in the new data. Default: the "
        "task of the same name. Repeats: each dataset takes the first that it has.",
    ),
]
Data = Annotated[
    list[str] | None, typer.Option(metavar="FOLDER", help="A folder of photographs, or a prepared dataset. Repeats.")
]
Recipe = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME|FILE",
        help="demo, demo-views, small, small-vit, base, base-vit, views, tiny-retmae, tiny-mae, careful, paper, "
        "paper-aux, mae or a YAML file. "
        "Default: small with --data, else demo-views. Repeat it to layer a file over a recipe.",
    ),
]


@app.command()
def prepare(
    photos: Annotated[str, typer.Argument(help="A folder of photographs.")],
    out: Annotated[str, typer.Option(metavar="DATASET", help="The folder to write.")],
    labels: Annotated[list[str] | None, typer.Option(metavar="TABLE", help="A table of labels. Repeats.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN[:KIND]", help="A column to predict. Repeats.")
    ] = None,
    patient: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of patient IDs.")] = None,
    image_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of file names.")] = None,
    split_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of train, val, test.")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Keep this for subgroups. Repeats.")] = None,
    missing: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="This means no label. Repeats.")] = None,
    masks: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Vessel or lesion masks. It may be the photographs' own folder."),
    ] = None,
    mask_background: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The masks' unmarked grey value or colour, as 255 or ff0000.")
    ] = None,
    masks_drawn_on: Annotated[
        str | None,
        typer.Option(metavar="stored|upright", help="Whether masks ignore their photographs' EXIF rotation."),
    ] = None,
    layout: Annotated[str | None, typer.Option(metavar="NAME", help="A layout, if not the one recognised.")] = None,
    positive: Annotated[
        list[str] | None, typer.Option(metavar="[TASK=]CLASS", help="The positive one of two classes. Repeats.")
    ] = None,
    patient_pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Finds the patient in a photograph's path, as '(P\\d+)_' does.")
    ] = None,
    overrides: Set = None,
) -> None:
    """Turn a folder of photographs and its labels into a dataset, and audit it."""
    _refuse_typos("prepare", overrides, folders=[photos, masks], files=[labels])
    result = retlab.prepare(
        photos,
        out,
        labels=labels or (),
        label=label or (),
        patient=patient,
        image_column=image_column,
        split_column=split_column,
        keep=keep or (),
        missing=missing or (),
        masks=masks,
        mask_background=mask_background,
        masks_drawn_on=masks_drawn_on,
        layout=layout,
        positive=positive or (),
        patient_pattern=patient_pattern,
        overrides=overrides,
    )
    _show(result)


@app.command()
def fit(
    data: Annotated[str, typer.Option(metavar="FOLDER", help="A dataset, or a folder in a known layout.")],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="A task, or a rule such as 'grade>=2'. Default: the only one.")
    ] = None,
    encoder: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{ENCODER_HELP} Default: DINOv2-S with further views. Repeats."),
    ] = None,
    external: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER", help="Data that is only tested. Repeats.")
    ] = None,
    external_task: MatchingTask = None,
    overrides: Set = None,
) -> None:
    """Make one model for a task, test it, and write its report. The same command again resumes it."""
    _refuse_typos("fit", overrides, folders=[data, external], encoders=encoder)
    options = {"encoder": encoder or (), "external": external or (), "external_task": external_task or ()}
    _show(retlab.fit(data, task, out, overrides=overrides, **options))


@app.command()
def validate(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: Annotated[
        list[str], typer.Option(metavar="FOLDER", help="A dataset, or a folder in a known layout. Repeats.")
    ],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    task: MatchingTask = None,
    encoder: MovedEncoder = None,
    overrides: Set = None,
) -> None:
    """Test a saved model on new cohorts, fitting nothing."""
    _refuse_typos("validate", overrides, folders=[data], model=model)
    _show(retlab.validate(model, data, out, task=task or (), encoder=encoder, overrides=overrides))


@app.command()
def pretrain(
    recipe: Recipe = None,
    data: Data = None,
    labelled: Annotated[
        list[str] | None,
        typer.Option("--eval", metavar="FOLDER", help="Labelled data to probe during the run. Repeats."),
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The folder to write. Default: one in runs/.")] = None,
    overrides: Set = None,
) -> None:
    """Adapt an encoder to your photographs, without labels. The same command again resumes it."""
    from retlab.config.loading import default_recipe  # which `--help` doesn't need

    _refuse_typos("pretrain", overrides, folders=[data, labelled], recipe=recipe or default_recipe(bool(data)))
    _show(retlab.pretrain(recipe, data or (), out, eval=labelled or (), overrides=overrides))


@app.command()
def lesions(
    data: Annotated[list[str], typer.Option(metavar="FOLDER", help="Photographs, or a prepared dataset. Repeats.")],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    overrides: Set = None,
) -> None:
    """Train a small encoder to find synthetic lesions, planted in your photographs. It needs no labels."""
    _refuse_typos("lesions", overrides, folders=[data])
    _show(retlab.lesions(data, out, overrides=overrides))


@app.command()
def doctor(
    recipe: Recipe = None,
    data: Data = None,
    out: Annotated[str | None, typer.Option(metavar="RUN", help="The folder that the run would write.")] = None,
    overrides: Set = None,
) -> None:
    """Check that a run would work here, and estimate its time and memory."""
    result = retlab.doctor(recipe, data or (), out, overrides=overrides)
    _show(result)
    if not result.passed:
        raise typer.Exit(1)


@app.command()
def embed(
    encoder: Annotated[str, typer.Option(metavar="NAME", help=ENCODER_HELP)],
    data: Annotated[str, typer.Option(metavar="FOLDER", help="A folder of photographs, or a prepared dataset.")],
    out: Annotated[str, typer.Option(metavar="FILE.parquet", help="The file to write.")],
    overrides: Set = None,
) -> None:
    """Write each photograph's features."""
    _refuse_typos("embed", overrides, folders=[data], encoders=encoder)
    _show(retlab.embed(encoder, data, out, overrides=overrides))


@app.command()
def evaluate(
    encoder: Annotated[list[str], typer.Option(metavar="NAME", help=f"{ENCODER_HELP} Repeats.")],
    data: Annotated[
        list[str], typer.Option(metavar="FOLDER", help="A dataset, or a folder in a known layout. Repeats.")
    ],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A task, or a rule such as 'grade>=2'. Default: all. Repeats."),
    ] = None,
    external: Annotated[
        list[str] | None, typer.Option(metavar="FOLDER", help="Data that is only tested. Repeats.")
    ] = None,
    protocol: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="probe (default), few-shot, knn, attentive, finetune, zero-shot, clip-adapter, tip-adapter, "
            "tip-adapter-f, fundus-adapter, prompt-tuning, segment or module:Class. Repeats.",
        ),
    ] = None,
    overrides: Set = None,
) -> None:
    """Compare encoders on labelled data. The same command again resumes it."""
    _refuse_typos("evaluate", overrides, folders=[data, external], encoders=encoder)
    options = {"task": task or (), "external": external or (), "protocol": protocol or ()}
    _show(retlab.evaluate(encoder, data, out, overrides=overrides, **options))


@app.command()
def similar(
    photos: Annotated[list[str], typer.Argument(help="Photographs, or folders of them.")],
    data: Annotated[str, typer.Option(metavar="FOLDER", help="The photographs, or the prepared dataset, to search.")],
    encoder: Annotated[str, typer.Option(metavar="NAME", help=ENCODER_HELP)],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    overrides: Set = None,
) -> None:
    """Show the most alike photographs of other patients, with their labels."""
    _refuse_typos("similar", overrides, folders=[data], files=[photos], encoders=encoder)
    _show(retlab.similar(photos, data, encoder, out, overrides=overrides))


@app.command()
def analyze(
    encoder: Annotated[list[str], typer.Option(metavar="NAME", help=f"A ViT. {ENCODER_HELP} Repeats.")],
    data: Annotated[str, typer.Option(metavar="FOLDER", help="A folder of photographs, or a prepared dataset.")],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    task: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A task or rule to probe. Default: all. Repeats.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Other images, with which to compare frequencies.")
    ] = None,
    overrides: Set = None,
) -> None:
    """Show what ViTs make of high and low frequencies. The same command again resumes it."""
    _refuse_typos("analyze", overrides, folders=[data, reference], encoders=encoder)
    _show(retlab.analyze(encoder, data, out, task=task or (), reference=reference, overrides=overrides))


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    photos: Annotated[list[str], typer.Argument(help="Photographs, or folders of them.")],
    out: Annotated[str, typer.Option(metavar="FILE.csv", help="The file to write.")],
    heatmaps: Annotated[bool, typer.Option("--heatmaps", help="Also draw where the evidence lies.")] = False,
    encoder: MovedEncoder = None,
    overrides: Set = None,
) -> None:
    """Run a fitted model on new photographs."""
    _refuse_typos("predict", overrides, files=[photos], model=model)
    _show(retlab.predict(model, photos, out, heatmaps=heatmaps, encoder=encoder, overrides=overrides))


@app.command()
def export(
    source: Annotated[str, typer.Argument(help="An encoder, or a model of `fit` or `evaluate`.")],
    format: Annotated[str, typer.Option(metavar="timm|onnx", help="timm's hub layout, or ONNX.")],
    out: Annotated[str, typer.Option(metavar="PATH", help="The folder, or the .onnx file, to write.")],
    encoder: MovedEncoder = None,
) -> None:
    """Write an encoder or a model for use without retlab."""
    _refuse_typos("export", encoders=source)
    _show(retlab.export(source, format, out, encoder=encoder))


@app.command()
def tune(
    space: Annotated[
        str,
        typer.Argument(
            help="A YAML file, or filter, loss_weights, loss_weights_tpe, ablation, data_efficiency, recipe, "
            "hmi_weight, terms or teachers."
        ),
    ],
    data: Annotated[
        list[str], typer.Option(metavar="FOLDER", help="Photographs to pre-train on, or with masks. Repeats.")
    ],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    labelled: Annotated[
        list[str] | None,
        typer.Option("--eval", metavar="FOLDER", help="Labelled data that ranks trials. Default: --data. Repeats."),
    ] = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Trials in all.")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME|FILE", help="The recipe that trials change.")] = None,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Give a local Ray its dashboard.")] = False,
    overrides: Set = None,
) -> None:
    """Search over settings with Ray Tune. The same command again resumes it."""
    _refuse_typos("tune", folders=[data, labelled])
    _show(
        retlab.tune(
            space,
            data,
            out,
            eval=labelled or (),
            trials=trials,
            recipe=recipe,
            dashboard=dashboard,
            overrides=overrides,
        )
    )


@app.command()
def replicate(
    data: Annotated[str, typer.Argument(help="A folder with a folder for each public data set: idrid, odir ...")],
    out: Annotated[str, typer.Option(metavar="FOLDER", help="The folder to write.")],
    part: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="data, study or tables. Default: all. Repeats.")
    ] = None,
    encoder: Annotated[
        list[str] | None, typer.Option(metavar="NAME[@PATH]", help="A published encoder for the tables. Repeats.")
    ] = None,
    overrides: Set = None,
) -> None:
    """Repeat retlab's study, and fill the papers' tables. The same command again resumes it."""
    _refuse_typos("replicate", folders=[data])
    _show(retlab.replicate(data, out, part=part or (), encoder=encoder or (), overrides=overrides))


@app.command()
def encoders() -> None:
    """List the built-in encoders and their licences."""
    rows = [
        [name, entry.description, entry.licence, entry.repository or f"{name}@PATH, from {entry.page}"]
        for name, entry in retlab.list_encoders().items()
    ]
    _show(aligned([["Name", "Model", "Licence", "Weights"], *rows]))
    _show("Also: a run folder, timm:NAME, open_clip:MODEL/TAG, NAME@PATH for a local file, or your own module:Class.")


@app.command()
def benchmark(
    recipe: Annotated[str, typer.Option(metavar="NAME|FILE", help="The recipe to time.")] = "careful",
    data: Data = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps on each side, or the baseline's trials.")] = 24,
    work: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="all, or one of its parts: pretrain, vit-b, mae, scores, augment, prepare, embed, bootstrap, critic, "
            "stream, start, one-step, help. Beside the first release: small-jobs, evaluate and copies. Also scale, "
            "filter-search, lightly-train and gpu.",
        ),
    ] = "pretrain",
    overrides: Set = None,
) -> None:
    """Time retlab's work beside plain baselines. `--work all` gives the whole table."""
    retlab.benchmark(recipe, data or (), steps, work=work, overrides=overrides)


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Open MLflow's UI on the runs of the local store."""
    retlab.ui(port)


def _refuse_typos(*arguments: Any, **options: Any) -> None:
    from retlab.commands.typos import refuse_typos  # `--help` needs none of its imports

    refuse_typos(*arguments, **options)


def _show(result: object) -> None:
    print(plain(str(result)))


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
