"""Library models whose like blocks are stamped out. `stamped` is how many are, in all their frames."""

import torch
import transformers as hf

from tests.cases.zoo import TEXT, generate, ids
from tests.support.inside import case, gradients

DEEP = TEXT | {"num_hidden_layers": 4}


def decoder(family="Llama", **config):
    config = getattr(hf, f"{family}Config")(**DEEP, num_key_value_heads=2, pad_token_id=0, **config)
    return hf.AutoModelForCausalLM.from_config(config).eval()


@case(stamped=3)
@torch.no_grad()
def llama_without_a_cache(compile):
    return compile(decoder(), split_blocks=True)(ids(), use_cache=False).logits


@case(stamped=6)
def llama_with_a_static_cache(compile):
    return generate(compile(decoder(), split_blocks=True), cache_implementation="static")


@case(stamped=9)
def llama_with_a_dynamic_cache(compile):
    return generate(compile(decoder(), split_blocks=True))


@case(stamped=3)
def llama_in_training(compile):
    model, tokens = decoder().train(), ids()
    return gradients(model, compile(model, split_blocks=True)(tokens, use_cache=False).logits)


@case(stamped=3)
def gemma_whose_layers_take_turns(compile):
    model = compile(decoder("Gemma2", head_dim=8, sliding_window=4), split_blocks=True)
    return generate(model, cache_implementation="static")


@case(stamped=3)
@torch.no_grad()
def qwen(compile):
    return compile(decoder("Qwen3", head_dim=8), split_blocks=True)(ids()).logits


@case(stamped=3)
@torch.no_grad()
def gpt2_with_a_cache(compile):
    config = hf.GPT2Config(n_embd=32, n_layer=4, n_head=4, vocab_size=64, bos_token_id=1, eos_token_id=1)
    return compile(hf.GPT2LMHeadModel(config).eval(), split_blocks=True)(ids()).logits


@case(stamped=3, but="feed_forward_chunk")  # Dynamo caches its signature, and only that answer becomes a premise
@torch.no_grad()
def bert_encoder(compile):
    return compile(hf.BertModel(hf.BertConfig(**DEEP)).eval(), split_blocks=True)(ids()).pooler_output


@case(stamped=2)  # the input of the first block has other strides
@torch.no_grad()
def diffusion_transformer(compile):
    import diffusers

    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "sample_size": 8}
    model = compile(diffusers.DiTTransformer2DModel(num_layers=4, **sizes).eval(), split_blocks=True)
    return model(torch.randn(1, 4, 8, 8), torch.tensor([10]), torch.tensor([1])).sample


@case(stamped=2)
@torch.no_grad()
def flux_transformer(compile):
    import diffusers

    sizes = {"attention_head_dim": 16, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    layers = {"num_layers": 3, "num_single_layers": 3, "num_attention_heads": 1}
    model = diffusers.FluxTransformer2DModel(axes_dims_rope=[4, 4, 8], **layers, **sizes)
    image, text, positions = torch.randn(1, 4, 64), torch.randn(1, 4, 8), torch.randn(4, 3)
    return compile(model, split_blocks=True)(image, text, text[:, 0], torch.ones(1), positions, positions + 1).sample
