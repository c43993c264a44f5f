"""Reading, surveying and validating in one call, with every problem reported at once."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from zerocore.config.keys import Section
from zerocore.config.reading import ConfigSource, read_config
from zerocore.config.root import Config
from zerocore.config.rules import apply_rules
from zerocore.config.survey import Finding, Outcome, Path, Survey
from zerocore.config.values import show
from zerocore.errors import ConfigError
from zerocore.log import is_first_rank, warn_once

_STRUCTURE_ADVICE = {
    "missing": "It is needed and has no default. Give it a value.",
    "model_type": 'Use a section, which looks like {"key": value, ...}.',
}


@dataclass(frozen=True)
class Review:
    """What each key will do. `config` is None if a value could not be read."""

    config: Config | None
    findings: dict[Path, Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.outcome in self._fatal]

    @property
    def warnings(self) -> list[Finding]:
        doubtful = {Outcome.UNKNOWN, Outcome.NO_EFFECT} - self._fatal
        return [finding for finding in self.findings.values() if finding.outcome in doubtful]

    @property
    def _fatal(self) -> set[Outcome]:
        strict = self.config is not None and self.config.strict
        return {Outcome.REFUSED, Outcome.INVALID} | ({Outcome.UNKNOWN} if strict else set())


def load_config(source: ConfigSource) -> Config:
    """Check a dict, a file, JSON text or base64, and return the typed config.

    Raises ConfigError with every bad or refused key. Unknown keys are warned of on the first rank,
    once each, since `zero.Init` and `initialize` read the same config.
    """
    if isinstance(source, Config):
        return source
    review = review_config(source)
    if is_first_rank():
        for warning in review.warnings:
            warn_once(f"Config: {warning}")
    if review.config is None or review.errors:
        lines = "".join(f"\n  {error}" for error in review.errors)
        raise ConfigError(f"The config cannot be used:{lines}")
    return review.config


def review_config(source: ConfigSource) -> Review:
    """Judge every key. Raises ConfigError only if the source cannot be read at all."""
    survey = Survey(read_config(source))
    config = None
    try:
        config = apply_rules(Config.model_validate(survey.cleaned), survey)
    except ValidationError as failure:
        for error in failure.errors():
            outcome = Outcome.REFUSED if error["type"] == "refused" else Outcome.INVALID
            survey.judge(tuple(map(str, error["loc"])), outcome, _advice(error))
    return Review(config, survey.findings)


def check_arguments(model: type[Section], arguments: dict[str, Any]) -> None:
    """Hold the arguments of a class built by hand to the rules of its config section."""
    try:
        model.model_validate(arguments)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise ConfigError(f"{error['loc'][0]} = {show(error['input'])}: {error['msg']}") from None


def _advice(error: ErrorDetails) -> str:
    advice = _STRUCTURE_ADVICE.get(error["type"], error["msg"])
    if isinstance(error["input"], str) and error["input"].endswith(","):
        advice += " A value that is not JSON is read as text up to the end of its line."
    return advice
