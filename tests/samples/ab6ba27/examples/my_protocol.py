"""A protocol of your own: retlab evaluate --protocol docs/examples/my_protocol.py:Forest ..."""

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from retlab.evaluation.protocols import Labelled, Photographs, Predictor, Protocol
from retlab.evaluation.protocols.probe import Probe


class Forest(Protocol):
    """A random forest on frozen features."""

    baseline = Probe  # runs too, and the report tests the difference

    def unsuited_task(self) -> str | None:
        return "it needs one class for each photograph" if self.task.kind in ("multilabel", "regression") else None

    def fit(self, train: Labelled, validation: Labelled) -> Predictor:
        forest = RandomForestClassifier(class_weight="balanced", random_state=self.settings.seed)
        forest.fit(train.features, train.targets[:, 0].astype(int))

        def predict(photographs: Photographs) -> np.ndarray:
            votes = np.zeros((len(photographs.features), len(self.task.classes)))
            votes[:, forest.classes_] = forest.predict_proba(photographs.features)
            logits = np.log(votes + 0.01)  # [photographs, classes]
            return logits[:, 1:] - logits[:, :1] if self.task.kind == "binary" else logits

        return predict
