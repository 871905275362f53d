"""retlab: pre-train and evaluate encoders for fundus photographs. For research, not for diagnosis.

Names are imported on first use, so `import retlab` loads neither torch nor Ray.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from retlab.benchmarks.benchmark import benchmark as benchmark
    from retlab.commands.analyze import analyze as analyze
    from retlab.commands.doctor import doctor as doctor
    from retlab.commands.embed import embed as embed
    from retlab.commands.evaluate import evaluate as evaluate
    from retlab.commands.export import export as export
    from retlab.commands.fit import fit as fit
    from retlab.commands.lesions import lesions as lesions
    from retlab.commands.predict import predict as predict
    from retlab.commands.prepare import prepare as prepare
    from retlab.commands.pretrain import pretrain as pretrain
    from retlab.commands.replicate import replicate as replicate
    from retlab.commands.similar import similar as similar
    from retlab.commands.tune import tune as tune
    from retlab.commands.validate import validate as validate
    from retlab.encoders.catalogue import list_encoders as list_encoders
    from retlab.encoders.encoder import Encoder as Encoder
    from retlab.encoders.encoder import TextSide as TextSide
    from retlab.encoders.loading import load_encoder as load_encoder
    from retlab.encoders.preprocessing import Preprocessing as Preprocessing
    from retlab.errors import RetlabError as RetlabError
    from retlab.errors import UserError as UserError
    from retlab.frequency.scores import token_scores as token_scores
    from retlab.tracking import ui as ui

_COMMANDS = "analyze doctor embed evaluate export fit lesions predict prepare pretrain replicate similar tune validate"
_HOMES = {name: f"commands.{name}" for name in _COMMANDS.split()} | {
    "Encoder": "encoders.encoder",
    "Preprocessing": "encoders.preprocessing",
    "RetlabError": "errors",
    "TextSide": "encoders.encoder",
    "UserError": "errors",
    "benchmark": "benchmarks.benchmark",
    "list_encoders": "encoders.catalogue",
    "load_encoder": "encoders.loading",
    "token_scores": "frequency.scores",
    "ui": "tracking",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'retlab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"retlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
