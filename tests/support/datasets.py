"""Source folders for tests, and `prepare` without Ray."""

from retlab.config.common import PrepareSettings
from retlab.data.audit import audit
from retlab.data.inventory import take_inventory
from retlab.data.labels.own_tables import LabelOptions
from retlab.data.manifest import build_manifest
from retlab.data.masks.reading import MaskOptions, legends_of, survey_masks
from retlab.data.shards import ShardJob, describe_shard, read_rows, shard_file, write_shard
from retlab.io.storage import Location


def touch(folder, *paths):
    """Labels are read before any photograph is decoded, so empty files will do."""
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()
    return folder


def labelling_of(folder, *tables, **options):
    return take_inventory(Location.of(folder), LabelOptions(tuple(map(str, tables)), **options)).labelling


def by_path(labelling, column):
    return dict(zip(labelling.paths, labelling.columns[column], strict=True))


class Prepared:
    """One shard, its manifest and its audit."""

    def __init__(
        self, source, out, *tables, masks=None, crop_to_field=False, background=None, drawn_on=None, **options
    ):
        self.out = Location.of(out)
        options = LabelOptions(tuple(map(str, tables)), **options)
        mask_options = MaskOptions(masks and Location.of(masks), background, drawn_on)
        found = take_inventory(Location.of(source), options, mask_options)
        surveyed = {}
        for path, files in found.masks.items():
            surveyed |= survey_masks(found.source / path, files)
        legends, self.mask_notes = legends_of(found.masks, surveyed, mask_options)
        settings = PrepareSettings(crop_to_field=crop_to_field)
        job = ShardJob(found.source, self.out, 0, found.labelling.paths, settings, legends, found.pseudonym_key)
        write_shard(job)
        described, problems, _ = describe_shard(job)
        self.manifest = build_manifest(described, found.labelling)
        self.rows = {row["path"]: row for row in self.manifest.to_pylist()}
        self.audit = audit(self.manifest, found.labelling.tasks, problems + found.labelling.problems)

    def stored(self, path, column="image"):
        return read_rows([(shard_file(self.out, 0), self.rows[path]["row"])], column)[0]

    def problems(self, kind):
        return {problem.path: problem.detail for problem in self.audit.problems if problem.problem == kind}
