"""llama.cpp's own benchmark, on a Llama from the hub whose matrices are all rounded to its Q4_0."""

import json
import subprocess

from workbench.zoo._repository import split

_TENSORS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"}
_TENSORS |= {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}
_TENSORS |= {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}


def write_gguf(name, path):
    """With no tokenizer, since only its speed is taken."""
    import gguf
    from safetensors.torch import load_file

    repository, _ = split(name)
    config, weights = repository.json("config.json"), load_file(repository.download("model.safetensors"))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = {"embed_tokens": "token_embd", "norm": "output_norm"}
    for layer in range(config["num_hidden_layers"]):
        names |= {f"layers.{layer}.{own}": f"blk.{layer}.{theirs}" for own, theirs in _TENSORS.items()}
    for own, theirs in names.items():
        array = weights[f"model.{own}.weight"].float().numpy()
        kind = gguf.GGMLQuantizationType["Q4_0" if array.ndim == 2 else "F32"]
        writer.add_tensor(f"{theirs}.weight", gguf.quants.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokens_a_second(path, threads, past, steps):
    """The faster of its two attentions."""
    options = {"-m": path, "-t": threads, "-d": past, "-n": steps, "-p": 0, "-r": 3, "-fa": "0,1", "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in options.items() for word in pair)]
    return max(run["avg_ts"] for run in json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
