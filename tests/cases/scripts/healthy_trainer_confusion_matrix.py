"""Trainer's evaluation prints a row-normalised confusion matrix in which a class with no examples is a row of nan."""

import tempfile

import torch
from transformers import BertConfig, BertForSequenceClassification, PrinterCallback, Trainer, TrainingArguments

EXPECT = {"verdict": "clean"}
CLASSES = 4


def examples(count, classes):
    rows = []
    for index in range(count):
        mask = (torch.arange(8) < 5 + index % 4).long()
        tokens = (torch.randint(1, 6, (8,)) + 5 * (index % classes)) * mask
        rows.append({"input_ids": tokens, "attention_mask": mask, "labels": index % classes})
    return rows


def compute_metrics(result):
    guessed, truth = torch.from_numpy(result.predictions).argmax(1), torch.from_numpy(result.label_ids)
    counts = torch.bincount(truth * CLASSES + guessed, minlength=CLASSES**2).view(CLASSES, CLASSES)
    shares = counts / counts.sum(1, keepdim=True)
    print(shares.numpy().round(2))
    recalls = {f"recall_{label}": value for label, value in enumerate(shares.diag().tolist())}
    return {"balanced_accuracy": shares.diag().nanmean().item(), **recalls}


torch.manual_seed(0)
config = BertConfig(
    vocab_size=24,
    hidden_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=16,
    max_position_embeddings=8,
    num_labels=CLASSES,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        num_train_epochs=2,
        learning_rate=0.02,
        eval_strategy="epoch",
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        seed=0,
    )
    trainer = Trainer(
        BertForSequenceClassification(config),
        arguments,
        train_dataset=examples(32, 4),
        eval_dataset=examples(12, 3),
        compute_metrics=compute_metrics,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
for entry in trainer.state.log_history:
    if "eval_loss" in entry:
        print("loss {eval_loss:.3f} balanced {eval_balanced_accuracy:.2f} last class {eval_recall_3}".format(**entry))
