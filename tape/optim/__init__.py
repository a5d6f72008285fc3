"""Optimizers, gradient clipping and learning-rate schedules.

methods     the optimizers, on the step and the saving and loading in `base`
soap        one more, which turns each matrix's gradient
parameters  finding the tensors in `params`, which may come in `groups`
slots       what an optimizer keeps for one tensor
settings    the range of every setting
states      the format of a `state_dict`
clipping    limiting gradients
schedules   changing the rate from step to step
"""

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
    PlateauSchedule,
    Schedule,
    StepSchedule,
    WarmupSchedule,
)
from tape.optim.soap import SOAP

__all__ = [
    "SGD",
    "SOAP",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "AddSign",
    "CosineSchedule",
    "LinearSchedule",
    "Optimizer",
    "PlateauSchedule",
    "PowerSign",
    "Powerball",
    "RMSprop",
    "Schedule",
    "StepSchedule",
    "WarmupSchedule",
    "clip_grad_norm",
    "clip_grad_value",
]

from tape.habits import explain_names as _explain_names

_explain_names(globals())
