"""Running a segmentation: token maps, then every head on one group of workers, then tables, models and report."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from retlab.cluster.connection import Cluster
from retlab.cluster.resources import WorkerPlan, plan_training
from retlab.config.loading import to_yaml
from retlab.config.settings import TrainSettings
from retlab.data.corpus import Corpus
from retlab.data.provenance import Provenance, describe_photographs
from retlab.encoders.adapting import vit_alone
from retlab.encoders.encoder import Encoder
from retlab.encoders.tokens import with_random_weights
from retlab.evaluation.cautions import audit_warnings, exposure_warnings
from retlab.evaluation.cells import Method, plan_cells
from retlab.evaluation.comparison import too_few_draws
from retlab.evaluation.mask_heads.trainer import STEPS_PER_ROUND, steps_for
from retlab.evaluation.photographs import Photographs
from retlab.evaluation.plan import Cell, distinct_names
from retlab.evaluation.protocols import Protocol
from retlab.evaluation.segmentation.fitting import SegmentFit
from retlab.evaluation.segmentation.plan import SegmentationPlan
from retlab.evaluation.segmentation.results import SegmentationResults, pixel_table, score_masks
from retlab.io.records import fingerprint
from retlab.io.storage import Location
from retlab.models.segmenter import write_segmenter
from retlab.models.writing import model_folder
from retlab.pipeline.channel import Channel
from retlab.pipeline.workers import run_workers
from retlab.pretraining.events import Saved
from retlab.reports.evaluation_summary import summarise
from retlab.reports.segmentation_report import segmentation_report, segmenter_card
from retlab.reports.terminal import progress_bar, say, warn
from retlab.workflows.evaluation import evaluation_inputs, write_tables
from retlab.workflows.evaluation_grid import SCRATCH, resampling_of
from retlab.workflows.evaluation_tracking import track_evaluation
from retlab.workflows.jobs import Job, Summary, run_job
from retlab.workflows.tokens import token_maps_of

Fits = dict[Cell, list[SegmentFit]]  # of each fold, for a cell whose task stands for all of a dataset's classes


def run_segmentation(
    cluster: Cluster,
    plan: SegmentationPlan,
    encoders: Sequence[Encoder],
    protocols: Sequence[type[Protocol]],
    folder: Location,
) -> Summary:
    settings = plan.settings
    without_views = [
        f"'{encoder.name}' joins several views. Segmentation reads the patch tokens of its ViT alone."
        for encoder in encoders
        if vit_alone(encoder) is not encoder
    ]
    encoders = [vit_alone(encoder) for encoder in encoders]
    named = dict(zip(distinct_names([encoder.name for encoder in encoders]), encoders, strict=True))
    inputs = evaluation_inputs(plan, named) | {"protocols": [one.name for one in protocols], "masks": plan.masks}
    cells, skipped = plan_cells(plan, named, protocols)
    saved = {cell.encoder for cell in cells}
    if settings.segment.random_weights:
        control = with_random_weights(named[next(iter(cells)).encoder], settings.seed)
        named[control.name] = control
        cells, _ = plan_cells(plan, named, protocols)
    training = TrainSettings(workers=settings.segment.workers, device=settings.features.device)
    resources = plan_training(training, cluster.capacity_for(training.device), to_lower="segment.workers")

    def work(job: Job) -> Summary:
        (folder / "config.yaml").write_text(to_yaml(settings))
        warnings = [warning for name, one in named.items() for warning in exposure_warnings(plan, name, one.origin)]
        for warning in (warnings := [*warnings, *without_views, *plan.warnings, *skipped, *audit_warnings(plan)]):
            warn(warning)
        fits = _plan_fits(cluster, plan, named, cells, folder / SCRATCH)
        _train(cluster, [*itertools.chain(*fits.values())], resources, folder / SCRATCH, training.max_failures)
        results = _score(plan, cells, fits)
        for warning in too_few_draws(results.comparisons, settings.report.draws):
            warnings.append(warning)
            warn(warning)
        write_tables(folder, results)
        for cell in (cell for cell in fits if cell.encoder in saved):
            _write_models(folder, cell, fits[cell], named[cell.encoder], results, warnings)
        summary = summarise(results) | {"warnings": warnings}
        shown = {cell: found for cell, found in fits.items() if cell.encoder in saved}
        (folder / "report.html").write_text(segmentation_report(results, summary, shown))
        without_photographs = segmentation_report(results, summary, {})
        run_id = track_evaluation(job, results, named, list(results.tables), without_photographs)
        return summary | {"mlflow_run_id": run_id}

    return run_job(folder, "evaluation", inputs, work, tracker=settings.tracking.experiment, scratch=[SCRATCH])


def _plan_fits(
    cluster: Cluster,
    plan: SegmentationPlan,
    encoders: Mapping[str, Encoder],
    cells: Mapping[Cell, Method],
    scratch: Location,
) -> Fits:
    fits: Fits = {}
    heads = {cell._replace(task=plan.joint[cell.dataset].task.name): method for cell, method in cells.items()}
    for cell, method in heads.items():
        cohort, canvas, inputs = plan.joint[cell.dataset], plan.canvases[cell.dataset], {}
        for name in cohort.scored_on:
            corpus = Corpus.of([plan.datasets[name]])
            maps: Any = token_maps_of(
                cluster, encoders[cell.encoder], corpus, plan.rows(name), plan.settings.features, canvas
            )
            inputs[name] = Photographs(maps, corpus=corpus)
        protocol: Any = type(method.protocol)(cohort.task, method.protocol.layout, plan.settings)
        title, folds = f"{protocol.title} on {cell.encoder}", len(cohort.splits.folds)
        fits[cell] = [
            SegmentFit(
                title + f", fold {fold}" * (folds > 1),
                scratch / f"{fingerprint(cell)}-{fold}",
                protocol,
                cohort,
                fold,
                canvas,
                inputs,
            )
            for fold in range(folds)
        ]
    return fits


def _train(cluster: Cluster, fits: list[SegmentFit], resources: WorkerPlan, scratch: Location, failures: int) -> None:
    if not (fits := [fit for fit in fits if not fit.is_done]):
        return
    say(f"Training {len(fits)} segmentation heads on {resources}.")
    steps = [steps_for(fit.protocol.settings.segment, len(fit.cohort.task.classes)) for fit in fits]
    with progress_bar("Training", sum(steps)) as advance:

        def show(event: tuple[int, int, float]) -> None:
            place, step, loss = event
            advance(sum(steps[:place]) + step, f"{fits[place].title}: loss {loss:.3f}")

        run_workers(cluster, functools.partial(_run_all, fits), show, resources, scratch, failures)


def _run_all(fits: list[SegmentFit], device: torch.device, channel: Channel) -> None:
    def report(place: int, step: int, loss: float) -> None:
        channel.send((place, step, loss))
        channel.send(Saved(step))

    for place, fit in enumerate(fits):
        if not fit.is_done:  # these workers may replace lost ones
            fit.run(device, functools.partial(report, place), channel.stop_asked)  # raises in a dismissed thread


def _score(plan: SegmentationPlan, cells: Mapping[Cell, Method], fits: Fits) -> SegmentationResults:
    tables: dict[Cell, list[pa.Table]] = {}
    rounds: dict[Cell, list[dict[str, Any]]] = {}
    for joint, fit in ((cell, fit) for cell, own in fits.items() for fit in own):
        found, split, classes = fit.result(), fit.cohort.splits.folds[fit.fold], fit.cohort.task.classes
        about = {"fold": fit.fold, "train_labels": len(split.train), "validation_labels": len(split.val)}
        for place, name in enumerate(classes):
            cell, steps = joint._replace(task=name), steps_for(plan.settings.segment, len(classes))
            rounds.setdefault(cell, []).extend(
                {"fold": fit.fold, "epoch": number, "step": min(steps, number * STEPS_PER_ROUND), "train_loss": loss}
                for number, loss in enumerate(found.losses, 1)
            )
            for dataset in plan.cohort_of(cell).scored_on:
                rows, counts = fit.cohort.tested_rows(dataset, fit.fold), found.counts[dataset][:, place]
                if counts.any():
                    table = pixel_table(rows, counts, **about, threshold=found.thresholds[place])
                    tables.setdefault(cell._replace(dataset=dataset), []).append(table)
    predictions = {cell: pa.concat_tables(found) for cell, found in tables.items()}
    resamplings = {name: resampling_of(plan, name) for name in plan.datasets}
    scores = {cell: score_masks(cell.task, table, resamplings[cell.dataset]) for cell, table in predictions.items()}
    return SegmentationResults(plan, cells, predictions, scores, rounds)


def _write_models(
    folder: Location,
    cell: Cell,
    fits: list[SegmentFit],
    encoder: Encoder,
    results: SegmentationResults,
    warnings: list[str],
) -> None:
    dataset = results.plan.datasets[cell.dataset]
    described = describe_photographs(dataset)
    for fit in fits:
        found, model = fit.result(), model_folder(folder, cell, fit.fold)
        about = {
            "dataset": cell.dataset,
            "synthetic": dataset.synthetic,
            "protocol": cell.protocol,
            "fold": fit.fold,
            "folds": len(fits),
            "train_labels": len(fit.cohort.splits.folds[fit.fold].train),
            "prepare": dataset.record.inputs["settings"],
            "classes": fit.cohort.task.classes,
            "thresholds": found.thresholds,
            "canvas": asdict(fit.canvas),
            "head": fit.protocol.head,
            "channels": results.plan.settings.segment.channels,
        }
        (model / "README.md").write_text(segmenter_card(about, results, cell, warnings))
        split = fit.cohort.splits.folds[fit.fold]
        fitted_on = Provenance.of(described.take(np.r_[split.train, split.val]), labelled=True)
        (encoder.provenance | fitted_on).write(model)
        write_segmenter(model, encoder, found.head, about)
