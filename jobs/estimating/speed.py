"""What a replica spends on a token: as it was measured, or as the catalogue suggests."""

import math
from dataclasses import dataclass
from statistics import fmean

from jobs.attempt import Attempt
from jobs.models.header import Header
from jobs.planning.catalogue import Card, cards
from jobs.planning.replica import Replica

# The model of the catalogue's rates: Llama 2 7B in Q4_0.
_REFERENCE_WEIGHTS = 6.74e9
_REFERENCE_BYTES = 3.83e9
# What one core would do with it, scaled from SmolLM2 on a Zen 5. Memory feeds no more than about 8.
_CORE = Card("", 1, prompt_rate=7.0, generation_rate=4.0)
_MOST_FED_CORES = 8
# In prompt tokens: even in a wide batch, a generated token has logits, and attends alone.
_GENERATED_COST = 2.0


@dataclass(frozen=True)
class Speed:
    prompt_token_seconds: float
    # A generation step takes `step_seconds`, and `output_token_seconds` for each row in it.
    step_seconds: float
    output_token_seconds: float

    def seconds(self, prompt_tokens: float, output_tokens: float, steps: float) -> float:
        generating = output_tokens * self.output_token_seconds + steps * self.step_seconds
        return prompt_tokens * self.prompt_token_seconds + generating


def measured_speed(attempts: list[Attempt]) -> Speed:
    prompt = sum(each.prompt_seconds for each in attempts) / sum(
        each.evaluated_prompt_tokens for each in attempts
    )
    seconds = sum(each.generation_seconds for each in attempts)
    tokens = sum(each.generated_tokens for each in attempts)
    steps = sum(each.generation_steps for each in attempts)
    if not (tokens and steps):
        return Speed(prompt, 0.0, _GENERATED_COST * prompt)
    fitted = [each.step_seconds for each in attempts if each.step_seconds is not None]
    step = fmean(fitted) if fitted else (seconds - tokens * _GENERATED_COST * prompt) / steps
    step = min(max(step, 0.0), seconds / steps)
    return Speed(prompt, step, (seconds - step * steps) / tokens)


def catalogue_speed(header: Header, replica: Replica) -> Speed:
    """Prompts are bound by arithmetic, and a step by reading the weights and the cache."""
    used = header.value("expert_used_count", 1) / max(header.value("expert_count", 1), 1) or 1.0
    layers = [tensor for tensor in header.tensors if not tensor.name.startswith("token_embd")]
    weights = sum(math.prod(each.shape) * (used if "_exps" in each.name else 1) for each in layers)
    # A batch reaches more experts than one row does.
    reached = 1 - (1 - used) ** replica.slots
    read = sum(each.bytes * (reached if "_exps" in each.name else 1) for each in header.tensors)
    read += sum(share.kv_bytes for share in (*replica.devices, replica.host) if share) / replica.lanes / 2

    known, total = cards(), max(replica.total_layers, 1)
    on_host = max(1 - replica.gpu_layers / total, replica.host_expert_layers / total)
    cores = min(replica.threads, _MOST_FED_CORES)
    # Each card's part of the model. One that the catalogue lacks counts as an A40.
    parts = [(known.get(share.card, Card("", 1)), share.layers / total) for share in replica.devices]
    parts.append((_CORE, on_host / cores))
    prompt = weights / _REFERENCE_WEIGHTS * sum(part / card.prompt_rate for card, part in parts)
    step = read / _REFERENCE_BYTES * sum(part / card.generation_rate for card, part in parts)
    return Speed(prompt, step, _GENERATED_COST * prompt)
