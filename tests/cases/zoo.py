"""Library models in small configurations, with no change to their code."""

import tempfile

import torch
import transformers as hf
from torch import nn

from tests.support.inside import CHANGED, RUN, case, gradients

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 64}


def ids(length=6):
    return torch.randint(3, 64, (2, length))


def llama():
    if CHANGED:  # transformers keeps a registry of the model classes that a process has built
        hf.BertModel(hf.BertConfig(**TEXT))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, num_key_value_heads=2, pad_token_id=0)).eval()


def generate(model, **keywords):
    prompt = ids()
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "output_logits": True}
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), return_dict_in_generate=True, **settings, **keywords
    )
    return output.sequences, output.logits


@case
def llama_generate_with_a_dynamic_cache(compile):
    return generate(compile(llama()))


@case
def llama_generate_with_a_static_cache(compile):
    return generate(compile(llama()), cache_implementation="static")


@case
def llama_training(compile):
    model, tokens = compile(llama().train()), ids()
    return gradients(model, model(tokens, labels=tokens, use_cache=False).loss)


@case
@torch.no_grad()
def gpt2(compile):
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=64, bos_token_id=1, eos_token_id=1)
    )
    return compile(model.eval())(ids()).logits


@case
@torch.no_grad()
def bert(compile):
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    output = compile(hf.BertModel(hf.BertConfig(**TEXT)).eval())(ids(), attention_mask=mask, output_hidden_states=True)
    return output.pooler_output, output.hidden_states


@case
@torch.no_grad()
def t5(compile):
    config = hf.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=2, num_heads=4, vocab_size=64)
    return compile(hf.T5ForConditionalGeneration(config).eval())(ids(), decoder_input_ids=ids(3)).logits


@case
@torch.no_grad()
def vit(compile):
    model = hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=8))
    return compile(model.eval())(torch.randn(2, 3, 16, 16)).logits


@case
@torch.no_grad()
def whisper(compile):
    sides = {
        f"{side}_{n}": v
        for side in ("encoder", "decoder")
        for n, v in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = hf.WhisperConfig(d_model=32, vocab_size=64, num_mel_bins=8, max_source_positions=8, **sides, **tokens)
    model = compile(hf.WhisperForConditionalGeneration(config).eval())
    return model(torch.randn(2, 8, 16), decoder_input_ids=ids(3)).logits


@case(backend="aot_eager")
@torch.no_grad()
def wav2vec2_which_asks_what_is_installed(compile):
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
    return compile(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**TEXT, **convolutions)).eval())(torch.randn(2, 32)).logits


@case(slack=5e-2)
@torch.no_grad()
def mixture_of_experts(compile):
    config = hf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2)
    model = hf.MixtralForCausalLM(config).eval()
    return compile(model)(ids()).logits


@case(slack=1e-3)
def diffusion_pipeline(compile):
    import diffusers

    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, in_channels=4, out_channels=8, num_layers=2, sample_size=8
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)
    pipeline = diffusers.DiTPipeline(transformer.eval(), vae.eval(), diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)
    compile(pipeline.transformer)
    pipeline.vae.decode = compile(pipeline.vae.decode)
    return torch.as_tensor(pipeline([1, 2], num_inference_steps=2, output_type="np").images)


@case(backend="aot_eager")
@torch.no_grad()
def flux(compile):
    import diffusers

    sizes = {
        "attention_head_dim": 16,
        "joint_attention_dim": 8,
        "pooled_projection_dim": 8,
        "axes_dims_rope": [4, 4, 8],
    }
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, num_attention_heads=1, **sizes)
    image, text, positions = torch.randn(1, 4, 64), torch.randn(1, 4, 8), torch.randn(4, 3)
    return compile(model)(image, text, text[:, 0], torch.ones(1), positions, positions + 1).sample


@case(backend="aot_eager")
@torch.no_grad()
def stable_diffusions_unet(compile):
    import diffusers

    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    model = diffusers.UNet2DConditionModel(block_out_channels=[32], cross_attention_dim=8, **blocks)
    return compile(model)(torch.randn(1, 4, 4, 4), 3, torch.randn(1, 2, 8)).sample


@case(slack=1e-3)
def conv_net_with_batch_norm(compile):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model, images = compile(hf.ResNetForImageClassification(config)), torch.randn(4, 3, 32, 32)
    trained = gradients(model, model(images).logits)
    with torch.no_grad():
        return trained, model.eval()(images).logits


@case
@torch.no_grad()
def lora_with_other_adapter_weights(compile):
    import peft

    model = peft.get_peft_model(
        llama(), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            nn.init.normal_(parameter, std=0.2 * RUN)
    return compile(model.eval())(ids()).logits


@case
def sentence_transformers(compile):
    from sentence_transformers import SentenceTransformer, models

    with tempfile.TemporaryDirectory() as folder:
        hf.BertModel(hf.BertConfig(**TEXT)).save_pretrained(folder)
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "warm", "start"]
        hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(folder)
        model = SentenceTransformer(modules=[models.Transformer(folder), models.Pooling(32)], device="cpu")
    compile(model[0].auto_model)
    return model.encode(["a warm start", "warm"], convert_to_tensor=True)
