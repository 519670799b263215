"""What a sample of the rows says about the context and cache that they need."""

import time
from array import array
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from statistics import fmean
lazy from dataclasses import replace
lazy from random import Random

from jobs.engine.messages import Wording
from jobs.errors import RowError, UsageError
from jobs.inputs.sampling import first_requests, sample_requests
from jobs.inputs.source import Source, open_source
from jobs.inputs.task import resolve_task
from jobs.models.files import ModelFiles
from jobs.models.header import Header, read_header
from jobs.planning.replica import Demand
from jobs.request import Request
from jobs.settings import Settings
lazy from jobs import builtin
lazy from jobs.engine.prompts import NO_TEMPLATE, Prompts
lazy from jobs.engine.row import Question
lazy from jobs.engine.scheduler import common_length
lazy from jobs.llama.loading import load_vocabulary
lazy from jobs.llama.vocabulary import Picture, Vocabulary

_SAMPLE_ROWS = 64
_SAMPLE_SECONDS = 0.5
_IMAGE_TOKENS = 512


def wording_of(settings: Settings, header: Header) -> Wording:
    """For a run that begins now."""
    template = settings.model.chat_template
    if template is None:
        template = header.chat_template
    elif "{" not in template:
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8")
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read model.chat_template={template}: {error}") from None
    return Wording(template, datetime.now().astimezone().isoformat(timespec="seconds"))


def measure_demand(settings: Settings, files: ModelFiles, source: Source | None = None) -> Demand:
    """Without a `source`, the settings' task is not resolved yet, and they may name no input."""
    header = read_header(files)
    if source is None:
        if settings.input is None:
            return builtin.demand(settings, header)
        settings = replace(settings, task=resolve_task(settings.task))
        source = open_source(settings)
    sample = sample_requests(source, settings, _SAMPLE_ROWS)
    _check_model(sample.requests, wording_of(settings, header), header)
    # Shuffled, so that the first few stand for the whole file if time runs out.
    requests = [sample.largest, *Random(0).sample(sample.requests, len(sample.requests))]
    questions = list(_questions(requests, prompts_of(settings, files)))

    ceiling = settings.context.tokens or header.trained_context or 2**24
    # A row that is too long fails, and needs no room, unless it may be cut to fit.
    lengths = [min(q.tokens, ceiling) for q in questions if q.tokens <= ceiling or q.request.overflow] or [1]
    typical = questions[1:] or questions
    prompts = [question.prompt.tokens for question in typical]
    common = min((common_length(prompts[0], prompt) for prompt in prompts), default=0)
    return Demand(
        rows=sample.rows,
        longest_tokens=max(lengths),
        mean_tokens=round(fmean([min(question.tokens, ceiling) for question in typical] or [1])),
        mean_prompt_tokens=round(fmean([min(len(prompt), ceiling) for prompt in prompts] or [1])),
        common_tokens=common,
        branches=max((len(q.passes) or q.request.sampling.n for q in typical), default=1),
        embeddings=any(request.kind == "embed" for request in requests),
    )


def preview(settings: Settings, files: ModelFiles, source: Source, count: int) -> Iterator[str]:
    """The first rows' prompts, as the model will see them."""
    prompts = prompts_of(settings, files)
    for number, request in enumerate(first_requests(source, settings, count)):
        try:
            tokens = Question.of(request, prompts).prompt.tokens
        except RowError as error:
            yield f"--- row {number}: error: {error}"
        else:
            yield f"--- row {number}: {len(tokens)} tokens\n{prompts.shown(request)}"


def prompts_of(settings: Settings, files: ModelFiles) -> Prompts:
    """Builds prompts as the engine will, with the model's vocabulary alone."""
    wording = wording_of(settings, read_header(files))
    return Prompts(Vocabulary(load_vocabulary(files)), wording, _guess_picture if files.mmproj else None)


def _guess_picture(data: bytes) -> Picture:
    """Only a loaded projector knows an image's size in tokens. A context that proves too small grows."""
    return Picture(data, array("i", [-1 - hash(data) % 2**30] * _IMAGE_TOKENS))


def _questions(requests: list[Request], prompts: Prompts) -> Iterator[Question]:
    deadline = time.monotonic() + _SAMPLE_SECONDS
    for number, request in enumerate(requests):
        if number > 1 and time.monotonic() > deadline:
            return
        try:
            yield Question.of(request, prompts)
        except RowError:
            continue


def _check_model(requests: list[Request], wording: Wording, header: Header) -> None:
    """Refuse now what would fail on every row."""
    asked = [request for request in requests if request.error is None and request.kind != "embed"]
    if asked and header.value("attention.causal") is False:
        raise UsageError("This model gives embeddings, not text. Add task=embed, or choose another model.")
    if asked and wording.chat_template is None and all(request.messages is not None for request in asked):
        raise UsageError(NO_TEMPLATE)
