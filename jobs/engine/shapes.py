"""How many tokens a batch takes from each sequence, to suit llama.cpp's kernels.

`wanted` has the tokens that each sequence has waiting, in line order. The first in line always gets some,
and an answer may be shorter than the line.
"""

# The CPU's kernels for matrices take this many tokens at a time.
_TILE = 4


def full_runs(wanted: list[int], batch_tokens: int, slow_sizes: range) -> list[int]:
    left = fast_size(min(sum(wanted), batch_tokens), slow_sizes)
    lengths = []
    for tokens in wanted:
        lengths.append(min(tokens, left))
        if not (left := left - lengths[-1]):
            break
    return lengths


def even_runs(wanted: list[int], batch_tokens: int, slow_sizes: range) -> list[int]:
    """Runs of one length, for which llama.cpp attends to each slot's cells alone. The others wait."""
    longest_first = enumerate(sorted(wanted, reverse=True), 1)
    total, length = max((count * tokens, tokens) for count, tokens in longest_first if tokens <= wanted[0])
    length = min(length, batch_tokens)
    size = fast_size(min(total, batch_tokens) // length * length, slow_sizes)
    length = min(length, size)
    chosen = set([place for place, tokens in enumerate(wanted) if tokens >= length][: size // length])
    return [length * (place in chosen) for place in range(len(wanted))]


def fast_size(tokens: int, slow_sizes: range) -> int:
    return (slow_sizes.start - 1) // _TILE * _TILE if tokens in slow_sizes else tokens
