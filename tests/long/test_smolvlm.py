"""The published SmolVLM-256M-Instruct against transformers. It downloads 500 MB."""

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

from vision import asked
from warmline import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=10, logprobs=0)
WHOLE, TILED = {"do_image_splitting": False}, {"size": {"longest_edge": 1024}}


def drawn(what):
    pen = ImageDraw.Draw(image := Image.new("RGB", (640, 300), "white"))
    if what == "circle":
        pen.ellipse((220, 50, 420, 250), "red")
    elif what == "triangle":
        pen.polygon([(320, 40), (180, 260), (460, 260)], "blue")
    else:
        pen.text((60, 100), what, "black", font_size=80)
    return image


@pytest.mark.parametrize(
    ("settings", "drawings"),
    [(WHOLE, ["circle"]), (WHOLE, ["circle", "OPEN 24"]), (TILED, ["OPEN 24"])],
    ids=["one", "several", "tiled"],
)
def test_float32_matches_transformers(settings, drawings):
    images, question = [*map(drawn, drawings)], "What do you see?"
    with LLM(MODEL, dtype="float32", mm_processor_kwargs=settings, max_model_len=1024) as llm:
        (result,) = llm.chat([asked(*images, question)], GREEDY)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL, **settings)
    processor = transformers.Idefics3Processor(pixels, tokenizer, 64, tokenizer.chat_template)
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": question}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[images], return_tensors="pt")
    assert inputs.pop("input_ids")[0].tolist() == result.prompt_token_ids

    reply, _ = result.outputs[0], inputs.pop("attention_mask")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        ids = torch.tensor([result.prompt_token_ids + reply.token_ids[:-1]])
        logits = model(input_ids=ids, **inputs).logits[0, -len(reply.token_ids) :]
    expected, tokens = logits.log_softmax(1).max(1)
    assert tokens.tolist() == reply.token_ids
    found = [scores[t].logprob for t, scores in zip(reply.token_ids, reply.logprobs, strict=True)]
    print(error := (torch.tensor(found) - expected).abs().max())
    assert error < 5e-3


def test_the_default_precision_reads_text_and_names_shapes():
    questions = {
        "circle": "What shape is this?",
        "triangle": "What shape is this?",
        "HARBOUR 58": "What does the text say?",
    }
    with LLM(MODEL, mm_processor_kwargs=WHOLE, max_model_len=1024) as llm:
        results = llm.chat([[asked(drawn(what), q)] for what, q in questions.items()], GREEDY)
    print(answers := [result.outputs[0].text.lower() for result in results])
    assert all(what.lower() in answer for what, answer in zip(questions, answers, strict=True))
