"""The Hugging Face Trainer, with evaluation as it trains."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


class MyTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        outputs = model(**inputs)
        if model.training:
            print("loss", outputs.loss.item())  # syncs: item
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def rows(count):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (count, 6))]


train_rows, eval_rows = rows(16), rows(4)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
args = TrainingArguments(
    "run",
    per_device_train_batch_size=4,
    num_train_epochs=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end="--best" in sys.argv,
    report_to=[],
)
trainer = MyTrainer(model, args, train_dataset=train_rows, eval_dataset=eval_rows)
trainer.train()
print(trainer.evaluate())
trainer.save_model("final")
