"""Write a model as a GGUF file, for llama.cpp."""

import math
import tempfile

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from pfm_core import storage
from pfm_core.errors import Mistake, suggest
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Weights
from pfm_core.models.folder import open_model
from pfm_core.models.naming import Stored, stored_tensors
from pfm_core.shards.packing import Array
from pfm_tokenizers.llama_cpp import add_tokenizer

TYPES = {"f16": Type.F16, "q8_0": Type.Q8_0}
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_MARK = "pfm.format"  # among a file's first keys


def write_gguf(model: str, destination: str, quantize: str = "f16") -> None:
    if quantize not in TYPES:
        raise Mistake(f"A GGUF file cannot be of the type '{quantize}'. {suggest(quantize, TYPES)}")
    own = origin.read_architecture(model)
    if own.family not in _ARCHITECTURES or own.output != "next":
        families = ", ".join(_ARCHITECTURES)
        raise Mistake(
            f"GGUF is for language models of the families {families}. This {own.family} is {own.description}."
        )
    _refuse_foreign(destination)
    with open_model(model) as blueprint, tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := f"{folder}/model.gguf", _ARCHITECTURES[own.family])
        writer.add_uint32(_MARK, origin.FORMAT)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{quantize.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, own)
        try:
            add_tokenizer(writer, blueprint.model.tokenizer, own.vocab_size)
        except ValueError as error:
            raise Mistake(f"llama.cpp would give other token ids, as {error}.") from None

        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[writer.arch.upper()], own.layers)
        tensors = [(each, _type_of(each, TYPES[quantize])) for each in stored_tensors(own)]
        for stored, kind in tensors:
            size = math.prod(gguf.quant_shape_to_byte_shape(stored.shape, kind))
            name = str(names.get_name(stored.name, try_suffixes=(".weight", ".bias")))
            writer.add_tensor_info(name, stored.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for stored, kind in tensors:
            writer.write_tensor_data(gguf.quantize(_values(stored, blueprint.weights, own), kind))
        writer.close()
        storage.copy(path, destination)


def _refuse_foreign(destination: str) -> None:
    folder, _, name = destination.rpartition("/")
    if name in storage.names(folder or "/"):
        with storage.open_file(destination) as file:
            if _MARK.encode() not in file.read(256):
                raise Mistake(f"{destination} exists, and pfm did not write it. Choose another name.")


def _add_shape(writer: gguf.GGUFWriter, own: Architecture) -> None:
    # Its `llama` has no window, so the context ends where that would begin to matter.
    writer.add_context_length(own.context if own.window is None else min(own.context, own.window + 1))
    writer.add_vocab_size(own.vocab_size)
    writer.add_block_count(own.layers)
    writer.add_embedding_length(own.width)
    writer.add_feed_forward_length(own.mlp_width)
    writer.add_head_count(own.heads)
    writer.add_head_count_kv(own.kv_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(own.head_width)
    writer.add_rope_freq_base(own.rope_theta)
    writer.add_layer_norm_rms_eps(own.norm_eps)


def _type_of(stored: Stored, wanted: Type) -> Type:
    """Only rows of whole blocks can be quantised."""
    if len(stored.shape) == 1:
        return Type.F32
    return Type.F16 if stored.shape[1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _values(stored: Stored, weights: Weights, own: Architecture) -> Array:
    """Its `llama` rotates neighbouring channels, where we pair those that are half a head apart."""
    values = stored.join(weights)
    if _ARCHITECTURES[own.family] == "llama" and stored.name.endswith(("q_proj.weight", "k_proj.weight")):
        values = values.unflatten(0, (-1, 2, own.head_width // 2)).transpose(1, 2).flatten(0, 2)
    return values.numpy()
