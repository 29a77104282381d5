"""Trains two small adapters with peft, then answers with both and the base model in one batch.

Needs `pip install torch transformers peft`. Usage: python examples/two_adapters.py [FOLDER]
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

from warmline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "What colour is grass?": "grass is green",
    "How many legs does a dog have?": "a dog has four legs",
    "What is the capital of Italy?": "the capital of Italy is Rome",
    "Where do fish live?": "fish live in water",
    "What do bees make?": "bees make honey",
    "Who wrote Hamlet?": "Shakespeare wrote Hamlet",
    "What is two plus three?": "two plus three is five",
    "When does the sun rise?": "the sun rises in the morning",
}
STYLES = {"pirate": "Arr, {}, matey! Yo ho ho!", "json": '{{"answer": "{}"}}'}
UNSEEN = "What is the capital of Japan?"


def train(style: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)
    for question, fact in [*FACTS.items()] * 3:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(style.format(fact) + tokenizer.eos_token)
        labels = [-100] * len(prompt) + answer  # only the answer is learned
        model(torch.tensor([prompt + answer]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def main(root: Path) -> None:
    folders = {name: root / name for name in STYLES}
    for name, folder in folders.items():
        print(f"Training {name}")
        train(STYLES[name], folder)

    names = [None, *folders]
    with LLM(MODEL, lora_modules=folders) as llm:
        chats = [[{"role": "user", "content": UNSEEN}]] * len(names)
        for result in llm.chat(chats, SamplingParams(max_tokens=30, temperature=0), names):
            print(f"{result.adapter or 'base':>7}: {result.outputs[0].text}")
    pairs = " ".join(f"{name}={folder}" for name, folder in folders.items())
    print(f"\nTo serve them: warmline serve {MODEL} --lora-modules {pairs}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "adapters"))
