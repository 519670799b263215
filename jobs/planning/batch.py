"""How many rows a replica takes at once, and the cache and batch that they need."""

import math
from dataclasses import dataclass

from jobs.planning.replica import Demand, Replica

# The kernels of a GPU and of BLAS gain from a wide batch, and the CPU's own do not.
WIDE_SLOTS = 128
CPU_SLOTS = 32
# On the CPU, prompts that share a beginning each pass over every cell in use, so more slots slow them.
PROMPT_BOUND_SLOTS = 24
MOST_LANES = 3
BATCH_TOKENS = 512
GPU_EMBEDDING_BATCH_TOKENS = 2048
# llama.cpp's limit, and the step to which it rounds a cache up.
MAX_SEQUENCES = 256
CACHE_STEP = 256


@dataclass(frozen=True)
class Batching:
    demand: Demand
    on_gpu: bool
    blas: bool = False
    # What the user fixed.
    context: int | None = None
    slots: int | None = None
    kv_type: str = "f16"
    # What the model allows. A trained context of 0 is unknown.
    trained_context: int = 0
    sequences_cost_memory: bool = False
    least_batch_tokens: int = 0

    @property
    def fewest_slots(self) -> int:
        return self.slots or min(self.demand.branches, WIDE_SLOTS)

    @property
    def most_slots(self) -> int:
        branches = self.demand.rows * self.demand.branches
        if not self.on_gpu and self._is_prompt_bound:
            usual = PROMPT_BOUND_SLOTS
        elif self.on_gpu or self.blas:
            usual = WIDE_SLOTS
        else:
            # Two batches' worth start together: a second wave would add steps with most slots empty.
            usual = branches if branches <= 2 * CPU_SLOTS else CPU_SLOTS
        return self.slots or max(self.fewest_slots, min(usual, branches))

    @property
    def needed_context(self) -> int:
        return self.context or self._trained(max(self.demand.longest_tokens, 1))

    def replica(self, slots: int) -> Replica:
        """A replica with this many slots, not yet placed."""
        if self.demand.embeddings:
            # A sequence is pooled only if it is evaluated whole, and nothing outlives its batch.
            usual = GPU_EMBEDDING_BATCH_TOKENS if self.on_gpu else BATCH_TOKENS
            cache_tokens = batch_tokens = _round_up(max(self.needed_context, usual))
            # llama.cpp aborts while it sizes the pooling unless the sequences divide the batch.
            sequences = 1 << (slots - 1).bit_length()
        else:
            batch_tokens = _round_up(max(BATCH_TOKENS, self.least_batch_tokens))
            cache_tokens = _round_up(max(self.needed_context, self._working_tokens(slots), batch_tokens))
            sequences = min(slots + self._spare_sequences(slots), MAX_SEQUENCES)
        return Replica(
            slots=slots,
            sequences=sequences,
            context=self.context or self._trained(cache_tokens),
            cache_tokens=cache_tokens,
            threads=1,
            batch_tokens=batch_tokens,
            kv_type=self.kv_type,
            embeddings=self.demand.embeddings,
            blas=self.blas,
        )

    @property
    def _is_prompt_bound(self) -> bool:
        demand = self.demand
        answers = demand.branches * (demand.mean_tokens - demand.mean_prompt_tokens)
        return not demand.embeddings and demand.mean_prompt_tokens - demand.common_tokens > 4 * answers

    def _working_tokens(self, slots: int) -> int:
        """Rows share their common beginning, and a row's branches share its prompt."""
        row = min(self.demand.mean_tokens, self.needed_context)
        prompt = min(self.demand.mean_prompt_tokens, row)
        common = min(self.demand.common_tokens, prompt)
        return common + math.ceil(slots / self.demand.branches) * (prompt - common) + slots * (row - prompt)

    def _spare_sequences(self, slots: int) -> int:
        return min(max(slots // 8, 2), 4) if self.sequences_cost_memory else max(slots // 2, 4)

    def _trained(self, tokens: int) -> int:
        return min(tokens, self.trained_context or tokens)


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / CACHE_STEP) * CACHE_STEP
