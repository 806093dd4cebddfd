"""Fine-tune distilgpt2 on answers alone. One prompt fills the whole context, which leaves its loss no token.

Needs `pip install transformers accelerate tensorboard`, and downloads the model. Then: tensorboard --logdir finetuned
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from lightning_nanguard import TransformersGuard

NAME, CONTEXT = "distilbert/distilgpt2", 16
PAIRS = [
    ("The capital of France is", " Paris."),
    ("Two plus two is", " four."),
    ("After a very long preamble that goes on and on and never quite gets to the point, the sky is", " blue."),
    ("Water freezes at", " zero degrees."),
]


def encode(tokenizer, prompt, answer):
    tokens = tokenizer(prompt + answer, truncation=True, max_length=CONTEXT)["input_ids"]
    prompt_length = len(tokenizer(prompt)["input_ids"])
    return {"input_ids": tokens, "labels": [-100 if i < prompt_length else token for i, token in enumerate(tokens)]}


if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    arguments = TrainingArguments(
        "finetuned", per_device_train_batch_size=1, num_train_epochs=1, logging_steps=1, report_to="tensorboard"
    )
    data = [encode(tokenizer, *pair) for pair in PAIRS]
    Trainer(model, arguments, train_dataset=data, callbacks=[TransformersGuard()]).train()
