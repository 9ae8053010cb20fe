"""Build the model that the live tests use: SmolLM2 as a Q8_0 GGUF file, without torch.

    python -m tests.support.build_gguf OUT.gguf [OWNER/MODEL]

OWNER/MODEL names another size of SmolLM2 on Hugging Face.
It needs gguf and huggingface_hub, and does nothing if the file is there already.
"""

import json
import sys
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEMPLATE = Path(__file__).with_name("tools.jinja")  # The model's own ignores tools.


def build(out, repository=REPOSITORY):
    import gguf
    from huggingface_hub import snapshot_download

    folder = Path(snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    partial = out.with_name(f"{out.name}.partial")
    out.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(partial, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_name(repository)
    add_shape(writer, config)
    add_tokenizer(writer, config, json.loads((folder / "tokenizer.json").read_bytes()))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    q8 = gguf.GGMLQuantizationType.Q8_0
    for key, tensor in tensors(folder / "model.safetensors", config):
        name = names.get_name(key, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quants.quantize(tensor, q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(out)


def add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def add_tokenizer(writer, config, tokenizer):
    from gguf import TokenType

    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(
        [int(TokenType.CONTROL if n in control else TokenType.NORMAL) for n in range(len(vocab))]
    )
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE.read_text(encoding="utf-8"))


def tensors(path, config):
    """Each bfloat16 tensor as float32, laid out as llama.cpp wants it."""
    import numpy as np

    raw = np.memmap(path, np.uint8, "r")
    data_start = 8 + int.from_bytes(bytes(raw[:8]), "little")
    index = json.loads(bytes(raw[8:data_start]))
    index.pop("__metadata__", None)
    rotary = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for key, about in index.items():
        halves = raw[data_start:][slice(*about["data_offsets"])].view(np.uint16)
        tensor = (halves.astype(np.uint32) << 16).view(np.float32).reshape(about["shape"])
        if heads := rotary.get(key.split(".")[-2]):  # The two halves of a head are interleaved.
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2)
        yield key, np.array(tensor).reshape(about["shape"])


if __name__ == "__main__":
    target = Path(sys.argv[1])
    if not target.exists():
        build(target, *sys.argv[2:])
