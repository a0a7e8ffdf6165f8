"""The steps of a run, with its validations, its log and its saved state."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from lorgnette.checkpoints.checkpoint import Json
from lorgnette.core.errors import InputError
from lorgnette.training.examples import Example
from lorgnette.training.model import AdaptedModel, Score
from lorgnette.training.options import DEFAULT_EPOCHS, TrainOptions
from lorgnette.training.schedule import Schedule
from lorgnette.training.work_folder import RunIdentity, WorkFolder

log = logging.getLogger(__name__)

_REPORT_SECONDS = 30  # between two lines of progress. The state is saved with each.
_VALIDATIONS = 4
_ADAM_BETAS = (0.9, 0.95)
_LARGEST_GRADIENT_NORM = 1.0


class Validation(NamedTuple):
    step: int
    loss: float
    wrong_tokens: float  # their share of the answers' tokens

    @property
    def rank(self) -> tuple[float, float]:
        """Wrong tokens come first, since a surer model's loss rises even as it errs less."""
        return self.wrong_tokens, self.loss


@dataclass
class Position:
    """How far a run has got. With the tensors, this is all that resuming needs."""

    step: int = 0
    progress: float = 0
    seconds_before_steps: float = 0
    seconds_in_steps: float = 0
    validations: list[Validation] = field(default_factory=list)

    @property
    def best(self) -> Validation | None:
        return min(self.validations, key=lambda validation: validation.rank, default=None)


def clock_time(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


class Loop:
    def __init__(
        self,
        model: AdaptedModel,
        score: Callable[[Example], Score],
        training: Sequence[Example],
        validation: Sequence[Example],
        options: TrainOptions,
        work: WorkFolder,
        identity: RunIdentity,
    ) -> None:
        self.position = Position()
        self.schedule = Schedule(
            len(training), options.epochs or DEFAULT_EPOCHS, options.batch_size, None, options.seed
        )
        self._model = model
        self._score = score
        self._training = training
        self._validation = validation
        self._options = options
        self._identity = identity
        self._work = work
        self._best_weights: dict[str, Tensor] = {}
        self._losses: list[float] = []  # since the last report
        self._optimizer = torch.optim.AdamW(
            model.weights.values(), betas=_ADAM_BETAS, weight_decay=0, fused=True
        )

    def resume(self, values: Json, tensors: dict[str, Tensor]) -> None:
        self.position = Position(**values)
        self.position.validations = [Validation(*each) for each in values["validations"]]
        self._model.set_weights(_section("weight", tensors))
        self._best_weights = _section("best", tensors)
        saved = self._optimizer.state_dict()
        moments = [_section(f"adam.{index}", tensors) for index in range(len(self._model.weights))]
        saved["state"] = {index: state for index, state in enumerate(moments) if state}
        self._optimizer.load_state_dict(saved)
        log.info("Going on from step %d of an earlier run.", self.position.step)

    def run(self, seconds_so_far: float) -> None:
        """Afterwards the model has the best step's weights."""
        position = self.position
        if position.step == 0:
            position.seconds_before_steps = seconds_so_far
        if self._options.seconds is not None:
            # A slow download must not leave the steps without any time.
            limit = self._options.seconds
            seconds = max(limit - position.seconds_before_steps, limit / 2)
            self.schedule = replace(self.schedule, seconds=seconds)
        began = time.monotonic() - position.seconds_in_steps
        next_report = 0.0
        while position.progress < 1:
            if not self._step():
                self._give_up()
                break
            position.seconds_in_steps = time.monotonic() - began
            earlier = position.progress
            progress = self.schedule.progress(position.step, position.seconds_in_steps)
            position.progress = max(earlier, progress)
            is_milestone = int(position.progress * _VALIDATIONS) > int(earlier * _VALIDATIONS)
            if is_milestone or time.monotonic() >= next_report:
                self._report(validates=is_milestone and bool(self._validation))
                next_report = time.monotonic() + _REPORT_SECONDS
        if self._best_weights:
            self._model.set_weights(self._best_weights)

    def _step(self) -> bool:
        """Returns False if the gradient is no longer finite."""
        position = self.position
        batch = self.schedule.batch(position.step)
        for index in batch:
            loss = self._score(self._training[index]).loss
            (loss / len(batch)).backward()
            self._losses.append(loss.item())
        weights = self._model.weights.values()
        norm = torch.nn.utils.clip_grad_norm_(weights, _LARGEST_GRADIENT_NORM)
        if not math.isfinite(norm):
            return False
        rate = self._options.learning_rate * self.schedule.rate_factor(position.progress)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        position.step += 1
        return True

    def _give_up(self) -> None:
        cause = f"Training diverged at step {self.position.step + 1}"
        best = self.position.best
        if best is None or not math.isfinite(best.loss):
            self._work.forget_state()  # No run could go on from it with these options.
            raise InputError(f"{cause}. Lower --learning-rate.")
        log.warning("%s, and ends there. A lower --learning-rate may do better.", cause)

    def _report(self, *, validates: bool) -> None:
        """The state is saved first, so that a step which has been logged is never lost."""
        position = self.position
        line = f"Step {position.step}, epoch {self.schedule.epoch(position.step):.2f}: "
        line += f"loss {fmean(self._losses):.3f}"
        self._losses = []
        if validates:
            result = self._validate()
            line += f", validation loss {result.loss:.3f}"
            line += f" with {result.wrong_tokens:.1%} of tokens wrong"
        self._work.save_state(self._identity, asdict(position), self._tensors())
        seconds_left = position.seconds_in_steps * (1 / position.progress - 1)
        log.info("%s. About %s left.", line, clock_time(seconds_left))

    @torch.no_grad()
    def _validate(self) -> Validation:
        scores = [self._score(example) for example in self._validation]
        loss = fmean(score.loss.item() for score in scores)
        wrong_tokens = fmean(score.wrong_tokens.item() for score in scores)
        result = Validation(self.position.step, loss, wrong_tokens)
        self.position.validations.append(result)
        if self.position.best == result:
            weights = self._model.weights.items()
            self._best_weights = {name: weight.to("cpu", copy=True) for name, weight in weights}
        return result

    def _tensors(self) -> dict[str, Tensor]:
        sections = {"weight": self._model.weights, "best": self._best_weights}
        for index, state in self._optimizer.state_dict()["state"].items():
            sections[f"adam.{index}"] = state
        return {
            f"{section}/{name}": tensor
            for section, tensors in sections.items()
            for name, tensor in tensors.items()
        }


def _section(section: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{section}/"
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }
