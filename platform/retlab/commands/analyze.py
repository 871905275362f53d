"""`retlab analyze`: the RetMAE paper's evidence for any ViT. Each finished encoder is saved, so it resumes."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import mannwhitneyu

from retlab import tracking
from retlab.analysis import sparsity
from retlab.analysis.attention import attention_colours
from retlab.analysis.encoder_analysis import EncoderAnalysis, Row, patient_groups
from retlab.analysis.tracing import Tracer
from retlab.cluster.actors import map_rows
from retlab.cluster.connection import Cluster
from retlab.config.evaluation import AnalyzeSettings, EvaluateSettings, OverlapSettings
from retlab.config.loading import Overrides, resolve, to_yaml
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.vit import Vit
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, exposure_warnings
from retlab.evaluation.overlap import leave_out_seen, scored_identity
from retlab.evaluation.plan import Plan, distinct_names, make_plan
from retlab.io import workspace
from retlab.io.records import Record, existing_record, fingerprint, flatten
from retlab.io.storage import PathLike
from retlab.reports.analysis_figures import attention_picture
from retlab.reports.analysis_report import AnalysisResults, analysis_report, answers
from retlab.reports.spreadsheet import without_nan, write_csv, write_rows
from retlab.reports.terminal import warn
from retlab.stats.significance import draws_warning
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike, as_encoder
from retlab.workflows.jobs import Job, Summary, run_job

SCORED_WITHOUT_RAY = 4096  # photographs; fewer take less time than starting its actors


@dataclass(frozen=True)
class AnalyzeResult:
    """`summary.json` holds the same, apart from `out`."""

    out: str
    answers: list[str]
    tables: dict[str, list[Row]]  # as in the CSV files of these names, apart from those with a row for each image
    warnings: list[str]
    mlflow_run_id: str

    def __str__(self) -> str:
        return "\n".join([*self.answers, f"Report: {self.out}/report.html"])


def analyze(
    encoder: Sequence[EncoderLike] | EncoderLike,
    data: PathLike,
    out: PathLike,
    *,
    task: Sequence[str] | str = (),
    reference: PathLike | None = None,
    overrides: Overrides = None,
) -> AnalyzeResult:
    """Analyse ViTs side by side. `reference` is a folder of other images, with which frequencies are compared."""
    settings, tasks = resolve(AnalyzeSettings, overrides), workspace.several(task)
    if settings.features.projected:
        raise UserError("The analyses read a ViT's own tokens, before any projection. Leave features.projected unset.")
    sources = [workspace.sources(one)[0] for one in (data, reference) if one]
    folder = workspace.output(out, outside=sources)
    earlier = existing_record(folder, "analysis", {"settings": settings.decisive()})
    loaded = [
        vit_alone(as_encoder(one, settings.features), "the analyses")
        for one in dict.fromkeys(workspace.several(encoder))
    ]
    encoders = dict(zip(distinct_names([one.name for one in loaded]), loaded, strict=True))
    if not list(map(Vit, loaded)):
        raise UserError("An analysis needs at least one --encoder.")
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        patient_groups(datasets[0], settings.seed)
        plan, warnings = _plan(datasets[0], tasks, encoders, settings, earlier)
        inputs = {
            "settings": settings.decisive(),
            "encoders": {name: one.fingerprint for name, one in encoders.items()},
            "data": [dataset.fingerprint for dataset in datasets],
            "tasks": list(tasks),
            "scored": scored_identity(plan) if plan else {},
        }

        def work(job: Job) -> Summary:
            for warning in warnings:
                warn(warning)
            (folder / "config.yaml").write_text(to_yaml(settings))
            parts, tables = {}, dict[str, list[Row]]()
            for name, one in encoders.items():
                if not (file := folder / f"parts/{fingerprint(name)}.json").is_file():
                    file.write_json(_analysed(cluster, one, datasets[0], plan, settings), indent=None)
                parts[name] = file.read_json()
                for table, rows in parts[name]["tables"].items():
                    tables.setdefault(table, []).extend({"encoder": name} | row for row in rows)
            shares, tables["high_frequency_share"] = _sparsity(cluster, datasets, settings) if reference else ({}, [])
            tables = {name: rows for name, rows in tables.items() if rows}
            few_draws = _too_few_draws(tables.get("subset_comparisons", []), settings.analysis.draws)
            for warning in few_draws:
                warn(warning)
            return _write(job, AnalysisResults(datasets[0], tables, parts, shares, warnings + few_draws), settings)

        summary = run_job(folder, "analysis", inputs, work, tracker=settings.tracking.experiment, scratch=["parts"])
    return AnalyzeResult(str(folder), **summary)


def _plan(
    dataset: Dataset,
    tasks: Sequence[str],
    encoders: Mapping[str, Encoder],
    settings: AnalyzeSettings,
    earlier: Record | None,
) -> tuple[Plan | None, list[str]]:
    overlap = settings.model_dump(include=set(OverlapSettings.model_fields))
    try:
        plan = make_plan([dataset], (), tasks, EvaluateSettings(seed=settings.seed, splits=settings.splits, **overlap))
        leave_out_seen(plan, list(encoders.values()), earlier)
    except UserError as error:
        if tasks:
            raise
        return None, [f"The token subsets get no AUROC. {error}"]
    warnings = [warning for name, one in encoders.items() for warning in exposure_warnings(plan, name, one.origin)]
    return plan, [*warnings, *plan.warnings, *audit_warnings(plan)]


def _too_few_draws(comparisons: Sequence[Row], draws: int) -> list[str]:
    tests = Counter(row["encoder"] for row in comparisons if not math.isnan(row["p_value"]))
    return draws_warning(max(tests.values(), default=0), draws, "Name fewer tasks", "analysis.draws")


def _analysed(
    cluster: Cluster, encoder: Encoder, dataset: Dataset, plan: Plan | None, settings: AnalyzeSettings
) -> dict[str, Any]:
    analysis, corpus = EncoderAnalysis(dataset, plan, settings, len(Vit(encoder).blocks)), Corpus.of([dataset])
    for half, rows in enumerate((analysis.to_fit, analysis.to_score)):
        tracer = Tracer(encoder.image_side(), corpus.take(rows), settings, analysis.ridges() if half else None)
        title = f"Analysing {encoder.name}, part {half + 1} of 2"
        for places, traced in map_rows(cluster, tracer, len(rows), settings.features.device, title):
            analysis.add(rows[places], traced)
    picture = None
    if settings.analysis.pictures:
        shown = np.random.default_rng(settings.seed).permutation(len(corpus))[: settings.analysis.pictures]
        pixels = encoder.stored_pixels(corpus, shown)
        picture = attention_picture(pixels, attention_colours(encoder, pixels))
    r2 = {", ".join(key): values.tolist() for key, values in analysis.per_image_r2().items()}
    return {"tables": analysis.tables(), "picture": picture, "scored": analysis.to_score.tolist(), "per_image_r2": r2}


def _sparsity(cluster: Cluster, datasets: Sequence[Dataset], settings: AnalyzeSettings) -> tuple[Any, list[Row]]:
    def over(dataset: Dataset, function: Any, *more: float) -> Any:
        corpus, title = Corpus.of([dataset]), f"Scoring {dataset.name}"
        work = functools.partial(function, corpus, settings.frequency, *more)
        return (found for _, found in map_rows(cluster, work, len(corpus), "cpu", title, SCORED_WITHOUT_RAY))

    threshold = sparsity.threshold(np.asarray(sum(over(datasets[1], sparsity.histogram))))
    shares = [np.concatenate(list(over(dataset, sparsity.shares, threshold))) for dataset in datasets]
    test = {"threshold": threshold, "mann_whitney_p": float(mannwhitneyu(*shares).pvalue)}
    named = {datasets[0].name: shares[0], f"{datasets[1].name} (reference)": shares[1]}
    rows = [{"data": name, "images": len(one), "median_share": float(np.median(one))} for name, one in named.items()]
    return named, [row | test for row in rows]


def _write(job: Job, results: AnalysisResults, settings: AnalyzeSettings) -> Summary:
    folder, (dataset, tables, parts, _, warnings) = job.folder, results
    for name, rows in tables.items():
        write_rows(folder / f"{name}.csv", rows)
    paths, first = dataset.manifest["path"].to_pylist(), next(iter(parts.values()))
    each = (
        [name, paths[row], *values]
        for name, part in parts.items()
        for row, *values in zip(part["scored"], *part["per_image_r2"].values(), strict=True)
    )
    write_csv(folder / "decodability_per_image.csv", ["encoder", "path", *first["per_image_r2"]], each)

    (folder / "report.html").write_text(page := analysis_report(results, pictures=True))
    parameters = flatten(settings.model_dump(mode="json")) | {"encoders": ", ".join(parts), "data": dataset.name}
    tags = tracking.job_tags("analysis", folder, dataset.synthetic)
    with job.tracked(parameters, tags) as run:
        _log_metrics(run, tables)
        for name in tables:
            run.log_file(f"{name}.csv", (folder / f"{name}.csv").read_bytes())
        with_pictures = tracking.takes_pictures(settings.tracking.pictures, dataset.synthetic)
        run.log_file("report.html", (page if with_pictures else analysis_report(results, pictures=False)).encode())
    stored = {name: without_nan(rows) for name, rows in tables.items()}
    return {"answers": answers(tables), "tables": stored, "warnings": warnings, "mlflow_run_id": run.id}


def _log_metrics(run: tracking.TrackedRun, tables: Mapping[str, list[Row]]) -> None:
    def log(value: float, *names: str, step: int = 0) -> None:
        if not math.isnan(value):
            run.log_metrics({"/".join(re.sub(r"[^\w-]+", "_", name)[:60] for name in names if name): value}, step)

    for row in tables["token_subsets"]:
        log(row["value"], row["encoder"], row["metric"], row["task"], row["subset"])
    for row in tables["layer_cka"]:
        log(row["cka"], row["encoder"], "cka_by_block", row["first"], row["second"], step=row["block"])
    for row in tables["decodability"]:
        log(row["pooled_r2"], row["encoder"], "r2", row["source"], row["depth"])
