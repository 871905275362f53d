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
from retlab.analysis.tracing import ByLayer, Tracer
from retlab.cluster.connection import Cluster
from retlab.cluster.on_device import map_rows
from retlab.cluster.placement import Workload
from retlab.config.evaluation import AnalyzeSettings, EvaluateSettings, OverlapSettings
from retlab.config.loading import Overrides, resolve, to_yaml
from retlab.data.corpus import Corpus
from retlab.data.dataset import Dataset
from retlab.data.read_plan import Indices
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.vit import Vit
from retlab.errors import UserError
from retlab.evaluation.cautions import audit_warnings, exposure_warnings
from retlab.evaluation.cohorts import distinct_names
from retlab.evaluation.overlap import leave_out_seen, scored_identity
from retlab.evaluation.plan import Plan, make_plan
from retlab.io import workspace
from retlab.io.records import Record, existing_record, fingerprint, flatten
from retlab.io.storage import Location, PathLike
from retlab.reports.analysis_figures import attention_picture
from retlab.reports.analysis_report import AnalysisResults, analysis_report, answers
from retlab.reports.spreadsheet import without_nan, write_csv, write_rows
from retlab.reports.terminal import warn
from retlab.stats.bootstrap import Floats
from retlab.stats.significance import draws_warning
from retlab.workflows.datasets import open_data
from retlab.workflows.features import EncoderLike, as_encoder
from retlab.workflows.jobs import Job, Summary, run_job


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
    sources = [workspace.sources(path)[0] for path in (data, reference) if path]
    folder = workspace.output(out, outside=sources)
    earlier = existing_record(folder, "analysis", {"settings": settings.decisive()})
    encoders = _load_vits(workspace.several(encoder), settings)
    with Cluster(settings=settings.cluster) as cluster:
        datasets = [open_data(cluster, source, settings.prepare, earlier) for source in sources]
        patient_groups(datasets[0], settings.seed)  # refuses too few patients, before the folder is made
        plan, warnings = _plan(datasets[0], tasks, encoders, settings, earlier)
        inputs = {
            "settings": settings.decisive(),
            "encoders": {name: vit.fingerprint for name, vit in encoders.items()},
            "data": [dataset.fingerprint for dataset in datasets],
            "tasks": list(tasks),
            "scored": scored_identity(plan) if plan else {},
        }

        def work(job: Job) -> Summary:
            for warning in warnings:
                warn(warning)
            (folder / "config.yaml").write_text(to_yaml(settings))
            parts = {}
            for name, vit in encoders.items():
                file = folder / f"parts/{fingerprint(name)}.json"
                if not file.is_file():
                    file.write_json(_analyse_encoder(cluster, vit, datasets[0], plan, settings), indent=None)
                parts[name] = file.read_json()
            tables = _joined_tables(parts)
            shares: dict[str, Floats] = {}
            if reference:
                shares, tables["high_frequency_share"] = _compare_frequencies(cluster, datasets, settings)
            few_draws = _too_few_draws(tables.get("subset_comparisons", []), settings.analysis.draws)
            for warning in few_draws:
                warn(warning)
            return _publish(job, AnalysisResults(datasets[0], tables, parts, shares, warnings + few_draws), settings)

        summary = run_job(folder, "analysis", inputs, work, tracker=settings.tracking.experiment, scratch=["parts"])
    return AnalyzeResult(str(folder), **summary)


def _load_vits(given: Sequence[EncoderLike], settings: AnalyzeSettings) -> dict[str, Encoder]:
    if not given:
        raise UserError("An analysis needs at least one --encoder.")
    vits = [vit_alone(as_encoder(encoder, settings.features), "the analyses") for encoder in dict.fromkeys(given)]
    for vit in vits:
        Vit(vit)  # refuses any other network
    return dict(zip(distinct_names([vit.name for vit in vits]), vits, strict=True))


def _plan(
    dataset: Dataset,
    tasks: Sequence[str],
    encoders: Mapping[str, Encoder],
    settings: AnalyzeSettings,
    earlier: Record | None,
) -> tuple[Plan | None, list[str]]:
    """The plan of the probes, which unlabelled photographs go without, and its warnings."""
    overlap = settings.model_dump(include=set(OverlapSettings.model_fields))
    try:
        plan = make_plan([dataset], (), tasks, EvaluateSettings(seed=settings.seed, splits=settings.splits, **overlap))
        leave_out_seen(plan, list(encoders.values()), earlier)
    except UserError as error:
        if tasks:
            raise
        return None, [f"The token subsets get no AUROC. {error}"]
    warnings = [warning for name, vit in encoders.items() for warning in exposure_warnings(plan, name, vit.origin)]
    return plan, [*warnings, *plan.warnings, *audit_warnings(plan)]


def _too_few_draws(comparisons: Sequence[Row], draws: int) -> list[str]:
    tests = Counter(row["encoder"] for row in comparisons if not math.isnan(row["p_value"]))
    return draws_warning(max(tests.values(), default=0), draws, "Name fewer tasks", "analysis.draws")


def _analyse_encoder(
    cluster: Cluster, encoder: Encoder, dataset: Dataset, plan: Plan | None, settings: AnalyzeSettings
) -> dict[str, Any]:
    """The ridges are fitted on one half of the patients, and then scored on the other."""
    analysis, corpus = EncoderAnalysis(dataset, plan, settings, len(Vit(encoder).blocks)), Corpus.of([dataset])

    def trace(rows: Indices, ridges: ByLayer | None, title: str) -> None:
        tracer = Tracer(encoder.image_side(), corpus.take(rows), settings, ridges)
        workload = Workload("embedding", len(rows), settings.features.device)
        for places, activations in map_rows(cluster, tracer, workload, f"Analysing {encoder.name}, {title}"):
            analysis.add(rows[places], activations)

    trace(analysis.to_fit, None, "part 1 of 2")
    trace(analysis.to_score, analysis.ridges(), "part 2 of 2")
    picture = None
    if settings.analysis.pictures:
        shown = np.random.default_rng(settings.seed).permutation(len(corpus))[: settings.analysis.pictures]
        pixels = encoder.stored_pixels(corpus, shown)
        picture = attention_picture(pixels, attention_colours(encoder, pixels))
    r2 = {", ".join(key): values.tolist() for key, values in analysis.per_image_r2().items()}
    return {"tables": analysis.tables(), "picture": picture, "scored": analysis.to_score.tolist(), "per_image_r2": r2}


def _joined_tables(parts: Mapping[str, Any]) -> dict[str, list[Row]]:
    """Each table that has rows, with those of every encoder."""
    tables: dict[str, list[Row]] = {}
    for encoder, part in parts.items():
        for name, rows in part["tables"].items():
            if rows:
                tables.setdefault(name, []).extend({"encoder": encoder} | row for row in rows)
    return tables


def _compare_frequencies(
    cluster: Cluster, datasets: Sequence[Dataset], settings: AnalyzeSettings
) -> tuple[dict[str, Floats], list[Row]]:
    """Each image's share of high-frequency pixels in the data and in the reference, and the table that tests them."""

    def measure(dataset: Dataset, function: Any, *arguments: float) -> list[Any]:
        corpus = Corpus.of([dataset])
        work = functools.partial(function, corpus, settings.frequency, *arguments)
        blocks = map_rows(cluster, work, Workload("embedding", len(corpus)), f"Scoring {dataset.name}")
        return [found for _, found in blocks]

    data, reference = datasets
    threshold = sparsity.threshold(np.sum(measure(reference, sparsity.histogram), 0))
    named = {data.name: data, f"{reference.name} (reference)": reference}
    shares = {name: np.concatenate(measure(dataset, sparsity.shares, threshold)) for name, dataset in named.items()}
    test = {"threshold": threshold, "mann_whitney_p": float(mannwhitneyu(*shares.values()).pvalue)}
    rows = [
        {"data": name, "images": len(each), "median_share": float(np.median(each))} for name, each in shares.items()
    ]
    return shares, [row | test for row in rows]


def _publish(job: Job, results: AnalysisResults, settings: AnalyzeSettings) -> Summary:
    """Write the tables and the report, and log them."""
    folder, dataset, tables = job.folder, results.dataset, results.tables
    for name, rows in tables.items():
        write_rows(folder / f"{name}.csv", rows)
    _write_r2_of_each_image(folder / "decodability_per_image.csv", results)
    page = analysis_report(results, pictures=True)
    (folder / "report.html").write_text(page)

    parameters = flatten(settings.model_dump(mode="json"))
    parameters |= {"encoders": ", ".join(results.parts), "data": dataset.name}
    tags = tracking.job_tags("analysis", folder, dataset.synthetic)
    with job.tracked(parameters, tags) as run:
        _log_metrics(run, tables)
        for name in tables:
            run.log_file(f"{name}.csv", (folder / f"{name}.csv").read_bytes())
        with_pictures = tracking.takes_pictures(settings.tracking.pictures, dataset.synthetic)
        run.log_file("report.html", (page if with_pictures else analysis_report(results, pictures=False)).encode())
    stored = {name: without_nan(rows) for name, rows in tables.items()}
    return {"answers": answers(tables), "tables": stored, "warnings": results.warnings, "mlflow_run_id": run.id}


def _write_r2_of_each_image(file: Location, results: AnalysisResults) -> None:
    paths, lines = results.dataset.manifest["path"].to_pylist(), []
    for encoder, part in results.parts.items():
        by_layer = part["per_image_r2"]
        lines += [[encoder, paths[row], *r2] for row, *r2 in zip(part["scored"], *by_layer.values(), strict=True)]
    write_csv(file, ["encoder", "path", *by_layer], lines)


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
