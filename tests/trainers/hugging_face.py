"""Hugging Face's Trainer with torch_compile=True: python hugging_face.py [lora] [checkpointing] [resume]"""

import sys

import torch
import transformers

transformers.set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
if "lora" in sys.argv:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
arguments = transformers.TrainingArguments(
    "output",
    torch_compile=True,
    torch_compile_backend="aot_eager",
    gradient_checkpointing="checkpointing" in sys.argv,
    max_steps=4,
    logging_steps=1,
    save_steps=2,
    per_device_train_batch_size=2,
    use_cpu=True,
    ddp_backend="gloo" if "ddp" in sys.argv else None,
    report_to=[],
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 8))]
trainer = transformers.Trainer(model, arguments, train_dataset=rows)
trainer.train(resume_from_checkpoint="output/checkpoint-2" if "resume" in sys.argv else None)
losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
traced = torch._dynamo.utils.counters["stats"]["calls_captured"]
sys.stdout.write(f'\nREPORT {{"traced": {traced}, "losses": {losses}}}\n')
