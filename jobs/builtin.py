"""The built-in benchmark's rows: random tokens, of a length that fills the context."""

from dataclasses import dataclass, fields
from random import Random

from jobs.cluster.where import uses_slurm
from jobs.errors import DoesNotFitError, UsageError
from jobs.models.header import Header
from jobs.planning.catalogue import names_cards
from jobs.planning.replica import Demand, Replica
from jobs.request import Request, Sampling
from jobs.settings import Settings
from jobs.settings.task import TaskSettings
lazy from jobs.planning.discovery import local_devices

# Prompt and output, where the user gives no length. On GPUs they are llama-bench's.
GPU_TOKENS = (512, 128)
CPU_TOKENS = (96, 32)
# A GPU takes as many rows as its memory holds. A CPU would spend hours on those, so it takes this much.
CPU_BATCH_TOKENS = 2048
PLENTY_OF_ROWS = 2**16

_ABOUT_ROWS = ("limit", "sample", "preview", "retry", "keep_columns")
_ABOUT_TEXT = ("prompt", "prompt_file", "system", "column", "choices", "schema", "regex", "image_column")


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    # 0 for embeddings.
    output_tokens: int
    shared_tokens: int
    vocabulary_size: int

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def batch(self, rows: int, number: int) -> list[Request]:
        """Beyond `shared_tokens`, no two of these begin alike, and nor do two batches in a row."""
        draw, vocabulary = Random(number), range(self.vocabulary_size)
        sampling = Sampling(max_tokens=max(self.output_tokens, 1), ignore_eos=True)
        requests = []
        shared = draw.choices(vocabulary, k=self.shared_tokens)
        shared[:1] = [number % self.vocabulary_size][: self.shared_tokens]
        for serial in range(number * rows, (number + 1) * rows):
            rest = draw.choices(vocabulary, k=self.prompt_tokens - self.shared_tokens - 1)
            tokens = [*shared, serial % self.vocabulary_size, *rest]
            kind = "generate" if self.output_tokens else "embed"
            requests.append(Request(tokens=tokens, raw=True, kind=kind, sampling=sampling))  # type: ignore[arg-type]
        return requests

    def rows_at_once(self, replica: Replica) -> int:
        if replica.embeddings:
            return replica.slots
        room = (replica.cache_tokens - self.shared_tokens) // (self.tokens - self.shared_tokens)
        return replica.lanes * max(1, min(replica.slots, room))


def check(settings: Settings) -> None:
    """Refuse the settings that only make sense with rows, or only without."""
    if settings.input is not None:
        given = [each.name for each in fields(settings.benchmark) if _is_set(settings.benchmark, each.name)]
        if given:
            raise UsageError(f"benchmark.{given[0]} is for runs without input=. Leave out one of the two.")
        return
    given = [key for key in _ABOUT_ROWS if _is_set(settings, key)]
    given += [f"task.{key}" for key in _ABOUT_TEXT if _is_set(settings.task, key)]
    given += [f"task={settings.task.kind}"] * (settings.task.kind not in ("generate", "embed"))
    if given:
        raise UsageError(f"{given[0]} needs rows: add input=FILE. Without them, a run only measures speed.")


def workload(settings: Settings, header: Header) -> Workload:
    asked, context = settings.benchmark, settings.context.tokens
    prompt, output = GPU_TOKENS if _on_gpus(settings) else CPU_TOKENS
    length = context or min(prompt + output, header.trained_context or prompt + output)
    if settings.task.kind == "embed" or header.value("attention.causal") is False:
        output = 0
    elif asked.output_tokens or settings.task.max_tokens != TaskSettings.max_tokens:
        output = asked.output_tokens or settings.task.max_tokens
    else:
        output = min(output, max(1, length // 4))
    prompt = asked.prompt_tokens or (context - output if context else min(prompt, length * 4 // 5))
    if prompt < 1 or prompt + output > (context or prompt + output):
        raise DoesNotFitError(
            f"A prompt of {max(prompt, 1)} tokens and an output of {output} do not fit context={context}. "
            "Raise the context, or lower benchmark.prompt_tokens or benchmark.output_tokens."
        )
    if asked.shared_tokens >= prompt:
        raise UsageError(f"benchmark.shared_tokens must be less than the prompt's {prompt} tokens.")
    return Workload(prompt, output, asked.shared_tokens, header.vocabulary_size)


def demand(settings: Settings, header: Header) -> Demand:
    work = workload(settings, header)
    is_fast = _on_gpus(settings) and settings.spill == "none"
    rows = PLENTY_OF_ROWS if is_fast else max(1, CPU_BATCH_TOKENS // work.tokens)
    return Demand(
        rows=max(rows, settings.slots or 1),
        longest_tokens=work.tokens,
        mean_tokens=work.tokens,
        mean_prompt_tokens=work.prompt_tokens,
        common_tokens=work.shared_tokens,
        embeddings=not work.output_tokens,
    )


def _on_gpus(settings: Settings) -> bool:
    """Before the queue this may be a guess; the node asks again, once `gpus` is settled."""
    if names_cards(settings.gpus):
        return True
    return settings.gpus.name != "cpu" and (uses_slurm(settings) or bool(local_devices(settings)))


def _is_set(group: object, key: str) -> bool:
    return bool(getattr(group, key) != getattr(type(group)(), key))
