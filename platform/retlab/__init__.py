"""retlab: pre-train and evaluate encoders for fundus photographs. For research, not for diagnosis.

Names are imported on first use, so `import retlab` loads neither torch nor Ray.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from retlab.benchmarks.benchmark import benchmark as benchmark
    from retlab.encoders.catalogue import list_encoders as list_encoders
    from retlab.encoders.encoder import Encoder as Encoder
    from retlab.encoders.encoder import TextSide as TextSide
    from retlab.encoders.loading import load_encoder as load_encoder
    from retlab.encoders.preprocessing import Preprocessing as Preprocessing
    from retlab.errors import RetlabError as RetlabError
    from retlab.errors import UserError as UserError
    from retlab.frequency.scores import token_scores as token_scores
    from retlab.stages.analyze import analyze as analyze
    from retlab.stages.embed import embed as embed
    from retlab.stages.evaluate import evaluate as evaluate
    from retlab.stages.export import export as export
    from retlab.stages.predict import predict as predict
    from retlab.stages.prepare import prepare as prepare
    from retlab.stages.pretrain import pretrain as pretrain
    from retlab.stages.replicate import replicate as replicate
    from retlab.stages.tune import tune as tune
    from retlab.tracking import ui as ui

_HOMES = {
    "Encoder": "encoders.encoder",
    "Preprocessing": "encoders.preprocessing",
    "RetlabError": "errors",
    "TextSide": "encoders.encoder",
    "UserError": "errors",
    "analyze": "stages.analyze",
    "benchmark": "benchmarks.benchmark",
    "embed": "stages.embed",
    "evaluate": "stages.evaluate",
    "export": "stages.export",
    "list_encoders": "encoders.catalogue",
    "load_encoder": "encoders.loading",
    "predict": "stages.predict",
    "prepare": "stages.prepare",
    "pretrain": "stages.pretrain",
    "replicate": "stages.replicate",
    "token_scores": "frequency.scores",
    "tune": "stages.tune",
    "ui": "tracking",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retlab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"retlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
