"""Optimizers, gradient clipping and learning-rate schedules."""

from tape.optim.base import Optimizer
from tape.optim.clipping import clip_grad_norm, clip_grad_value
from tape.optim.methods import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    AddSign,
    Powerball,
    PowerSign,
    RMSprop,
)
from tape.optim.schedules import (
    CosineSchedule,
    LinearSchedule,
    Schedule,
    StepSchedule,
    WarmupSchedule,
)

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AddSign",
    "CosineSchedule",
    "LinearSchedule",
    "Optimizer",
    "PowerSign",
    "Powerball",
    "RMSprop",
    "Schedule",
    "StepSchedule",
    "WarmupSchedule",
    "clip_grad_norm",
    "clip_grad_value",
]
