"""A Llama in Q8_0 to measure speed with. Of its 128k tokens, the first 49k are SmolLM2's.

python -m scripts.stand_in thin thin.gguf    one narrow random layer, so that the host's work dominates
python -m scripts.stand_in 8b 8b.gguf        the shape and cost of Llama 3.1 8B, and the answers of SmolLM2

llama-server applies a grammar only once a token has broken it. Random weights break it at every token, which
would flatter us, so `8b` is SmolLM2-135M amid random blocks whose scale is 0.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from jobs.config import compose_settings
from jobs.models.locate import obtain

type Tensor = NDArray[Any]

VOCABULARY = 128_256
Q8_0 = gguf.GGMLQuantizationType.Q8_0
BLOCK_VALUES, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q8_0]
BYTE_SPREAD = 256 / 12**0.5
# The logits' standard deviation. Real models' are about as wide.
LOGIT_SPREAD = 3.0
# A control token that SmolLM2 never says. The tokens that it lacks get this one's logit.
UNLIKELY_TOKEN = 9


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads


SMOLLM = Shape(30, 576, 1536, 9, 3)
SHAPES = {"thin": Shape(1, 64, 128, 1, 1), "8b": Shape(32, 4096, 14336, 32, 8)}


def write_model(shape: Shape, path: Path) -> Path:
    smollm = gguf.GGUFReader(obtain(compose_settings(["model=smollm2_135m"])).shards[0])
    tensors, epsilon = dict(_random_tensors(shape)), 1e-5
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(shape.layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    if shape.width > SMOLLM.width:
        epsilon *= SMOLLM.width / shape.width
        writer.add_rope_freq_base(smollm.fields["llama.rope.freq_base"].contents())
        _implant(smollm, tensors, shape)
    writer.add_layer_norm_rms_eps(epsilon)
    _copy_tokenizer(smollm, writer)
    for name, data in tensors.items():
        writer.add_tensor(f"{name}.weight", data, raw_dtype=Q8_0 if data.ndim == 2 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _random_tensors(shape: Shape) -> Iterator[tuple[str, Tensor]]:
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int, gain: float = 1.0) -> Tensor:
        """Random bytes are valid blocks, once each has its scale."""
        data = random.bit_generator.random_raw(rows * _bytes(columns) // 8).view(np.uint8).reshape(rows, -1)
        _scales(data)[:] = gain / columns**0.5 / BYTE_SPREAD
        return data

    kv_width = shape.kv_heads * shape.head_width
    yield "token_embd", matrix(VOCABULARY, shape.width, shape.width**0.5)
    yield "output", matrix(VOCABULARY, shape.width, LOGIT_SPREAD)
    yield "output_norm", np.ones(shape.width, np.float32)
    for block in (f"blk.{layer}" for layer in range(shape.layers)):
        for name in "attn_norm", "ffn_norm":
            yield f"{block}.{name}", np.ones(shape.width, np.float32)
        widths = {"attn_q": shape.width, "attn_k": kv_width, "attn_v": kv_width, "attn_output": shape.width}
        for name, rows in (widths | {"ffn_gate": shape.hidden, "ffn_up": shape.hidden}).items():
            yield f"{block}.{name}", matrix(rows, shape.width)
        yield f"{block}.ffn_down", matrix(shape.width, shape.hidden)


def _implant(smollm: gguf.GGUFReader, tensors: dict[str, Tensor], shape: Shape) -> None:
    """Silences the tensors, and writes SmolLM2's where they compute what they did."""
    sources = {tensor.name.removesuffix(".weight"): tensor.data for tensor in smollm.tensors}
    own = sources["token_embd"]
    sources["output"] = np.vstack([own, own[[UNLIKELY_TOKEN] * (VOCABULARY - len(own))]])
    stretch, within = shape.head_width // SMOLLM.head_width, np.arange(SMOLLM.head_width)
    # RoPE turns neighbouring pairs, and each pair must keep its frequency.
    turned = within // 2 * 2 * stretch + within % 2
    kv_heads = np.arange(SMOLLM.kv_heads)[:, None]
    heads = (kv_heads * (shape.heads // shape.kv_heads) + np.arange(SMOLLM.heads // SMOLLM.kv_heads)).ravel()
    q_starts, kv_starts = heads[:, None] * shape.head_width, kv_heads * shape.head_width
    rows = {"attn_q": q_starts + turned, "attn_k": kv_starts + turned, "attn_v": kv_starts + within}
    columns = {"attn_output": heads[:, None] * _bytes(shape.head_width) + np.arange(_bytes(len(within)))}
    for name, data in tensors.items():
        kind, source = name.rpartition(".")[2], sources.get(name)
        if data.ndim == 2:
            _scales(data)[:] = 0
        if source is None:
            continue
        if data.ndim == 1:
            # The norm's mean now counts the zeros too.
            data[: SMOLLM.width] = source * (SMOLLM.width / shape.width) ** 0.5
            continue
        places = rows.get(kind, np.arange(len(source))), columns.get(kind, np.arange(source.shape[1]))
        data[np.ix_(*map(np.ravel, places))] = source
        if kind == "attn_q":
            # Attention divides by the root of a head's width.
            _scales(data)[:] *= stretch**0.5


def _scales(blocks: Tensor) -> Tensor:
    return blocks.view(np.float16).reshape(-1, BLOCK_BYTES // 2)[:, 0]


def _bytes(values: int) -> int:
    return values // BLOCK_VALUES * BLOCK_BYTES


def _copy_tokenizer(smollm: gguf.GGUFReader, writer: gguf.GGUFWriter) -> None:
    for key, field in smollm.fields.items():
        if key.startswith("tokenizer."):
            value = field.contents()
            if key == gguf.Keys.Tokenizer.LIST:
                value += [f"Ġword{number}" for number in range(len(value), VOCABULARY)]
            elif key == gguf.Keys.Tokenizer.TOKEN_TYPE:
                value += [int(gguf.TokenType.NORMAL)] * (VOCABULARY - len(value))
            writer.add_key_value(key, value, field.types[0], *field.types[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    write_model(SHAPES[options.shape], options.path)
