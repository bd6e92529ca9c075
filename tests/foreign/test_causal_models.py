"""A training step of every causal language model in transformers that can be built at a toy size."""

import copy

import huggingface_hub.constants
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from ways import check_all

from tensorkit import pretend_gpu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TOY = {
    64: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim intermediate_size ffn_dim d_ff d_inner"
    " dff decoder_ffn_dim encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size"
    " lru_width intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size attention_hidden_size",
    16: "head_dim d_head v_head_dim kv_lora_rank q_lora_rank",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads"
    " num_key_value_heads decoder_attention_heads encoder_attention_heads attention_heads num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id",
}
SIZES = {name: size for size, names in TOY.items() for name in names.split()}


def shrunk(config):
    """Its class is asked for a toy, so that what it derives from the sizes is right."""
    options = {name: size for name, size in SIZES.items() if type(vars(config).get(name)) is int}
    options |= {name: shrunk(part) for name, part in vars(config).items() if name in config.sub_configs and part}
    return type(config)(**options)


def toy(kind):
    config = shrunk(transformers.AutoConfig.for_model(kind))
    cls = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    config = config if isinstance(config, cls.config_class) else config.get_text_config()
    with torch.device("meta"):
        if cls(copy.deepcopy(config)).num_parameters() > 20_000_000:
            raise ValueError("it is still large")
    return cls(config).train()


@pytest.fixture(params=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
def original(request, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    torch.manual_seed(0)
    try:
        return toy(request.param)
    except Exception as error:
        pytest.skip(f"it does not build at a toy size: {str(error)[:80]}")


def test_a_training_step(original):
    def step(label):
        model, ids = copy.deepcopy(original), label(torch.randint(2, 64, (2, 8)))
        logits = model(input_ids=ids, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return logits, list(model.parameters())

    check_all([step])


def test_a_training_step_on_the_pretend_gpu(original):
    ids = torch.randint(2, 64, (2, 8))

    def step(device):
        model, batch = copy.deepcopy(original).to(device), ids.to(device)
        torch.manual_seed(0)
        logits = model(input_ids=batch, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten()).backward()
        torch.optim.AdamW(model.parameters()).step()
        assert {each.grad.device.type for each in model.parameters() if each.grad is not None} == {device}
        return logits.cpu()

    try:
        expected = step("cpu")
    except Exception as error:
        pytest.skip(f"plain torch cannot run it: {str(error)[:80]}")
    with pretend_gpu():
        torch.testing.assert_close(step("cuda"), expected, rtol=1e-3, atol=1e-3, equal_nan=True)
