"""What every protocol offers. Only `fit` has to be written."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from retlab.config.evaluation import EvaluateSettings
from retlab.data.tasks import Task
from retlab.evaluation.photographs import Labelled, Photographs
from retlab.evaluation.scoring import LABELS, Scorer
from retlab.evaluation.splits import Budget
from retlab.stats.bootstrap import Floats
from retlab.stats.metrics import is_one_of_many

if TYPE_CHECKING:
    from retlab.encoders.encoder import Encoder

Predictor = Callable[[Photographs], Floats]  # gives logits [N, outputs], or a regression's values [N, 1]


class Protocol:
    """A way from an encoder and labels to predictions. One is made for each encoder and task."""

    name: ClassVar[str]  # in the tables. Unless it is given, the class's name
    title: ClassVar[str]  # in a report. Protocols with one title are one line in the figure of label efficiency
    action: ClassVar[str]  # before an encoder's name, in the sentence that compares it with its baseline
    saves_model: ClassVar[bool]  # `fit` returns a `Head`, which is saved for `retlab predict`
    baseline: ClassVar[type[Protocol] | None] = None  # runs too, and each encoder is compared with itself under it
    trains_encoder: ClassVar[bool] = False  # it has no `fit`: training workers run a `Finetuning`
    reads_tokens: ClassVar[bool] = False  # `features` is a `StoredTokens`, with each photograph's patch tokens
    reads_quarters: ClassVar[bool] = False  # `features` is [N, 5, D]: of the whole photograph, then of each quarter
    may_be_skipped: ClassVar[bool] = False  # beside others, where it suits nothing. Otherwise that is refused
    predicts_masks: ClassVar[bool] = False  # it has no `fit`: training workers run a `MaskTraining`
    scorer: ClassVar[Scorer] = LABELS

    def __init_subclass__(cls) -> None:
        """These four aren't inherited, or a variant of the probe would take its place."""
        own = vars(cls)
        cls.name, cls.saves_model = own.get("name", cls.__name__), own.get("saves_model", False)
        cls.title, cls.action = own.get("title", cls.name), own.get("action", f"{cls.name} on")

    def __init__(self, task: Task, layout: str, settings: EvaluateSettings) -> None:
        self.task, self.layout, self.settings = task, layout, settings

    @property
    def outputs(self) -> int:
        """One for each class or label. A binary task has one, for the positive class, and so has a regression."""
        return len(self.task.classes) if is_one_of_many(self.task.kind) or self.task.kind == "multilabel" else 1

    @property
    def is_rival(self) -> bool:
        """Whether it only competes with its baseline, and leaves no model of its own."""
        return self.baseline is not None and not self.saves_model

    def budgets(self) -> list[Budget]:
        """How many of the training labels `fit` gets. Each budget is a line of the leaderboard."""
        return [Budget()]

    def seeds(self) -> int:
        """How many subsets are drawn at each budget."""
        return 1

    def augmented_copies(self) -> int:
        """How many augmented copies of each training photograph `fit` gets."""
        return 0

    def unsuited_encoder(self, encoder: Encoder) -> str | None:
        """The reason to skip this encoder, if there is one."""
        return None

    def unsuited_task(self) -> str | None:
        """The reason to skip the task, if there is one."""
        return None

    def prepare(self, encoder: Encoder) -> None:
        """Keep what `fit` needs of the encoder. This runs once, before the protocol is sent to the workers."""

    def inputs(self, encoder: Encoder, photographs: Photographs) -> Photographs:
        """A whole dataset as `fit` will read it, with tokens for features, say. All tasks share the result."""
        return photographs

    def fit(self, train: Labelled, validation: Labelled) -> Predictor | Mapping[str, Predictor]:
        """Never sees a test photograph. Of several predictors, by name, the one called `ensemble` is the result."""
        raise NotImplementedError

    def decisive(self) -> Any:
        """What decides the result apart from the settings, as JSON. An evaluation only resumes if it is the same."""
        return None

    def note(self) -> str:
        """What the report should say of how the task was done."""
        return ""

    def describe(self, budget: Budget) -> str:
        labels = str(budget) if budget.per_class else f"{100 * budget.fraction:g}% of labels"
        return f"{self.title}, {labels}" if self.title else labels
