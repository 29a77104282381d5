"""What speculation gains on real prompts, one stream at a time."""

from typing import NamedTuple

from warmline.api.llm import LLM
from warmline.outputs import RequestOutput
from warmline.sampling_params import SamplingParams

_FUNCTION = '''\
def summarise_orders(orders, minimum_total=0):
    """Return the number of orders and the amount spent, for each customer."""
    result = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        total = sum(item["price"] * item["quantity"] for item in order["items"])
        if total < minimum_total:
            continue
        entry = result.setdefault(order["customer"], {"count": 0, "spent": 0.0})
        entry["count"] += 1
        entry["spent"] += total
    return result
'''
_NOTICE = """\
The town library will close for repairs from the third of March until the end of April. During \
that time, books can be returned at the post office on Mill Street, and no fines will be \
charged. The children's reading hour moves to the school hall, on Saturdays at ten in the \
morning. Members can still borrow electronic books through the website. The repairs will \
replace the roof, which has leaked since last winter, and add a lift to the upper floor. The \
council expects the work to cost about two hundred thousand pounds, half of which comes from a \
national grant."""

PROMPTS = {
    "chat": "I have never cooked before. How do I make a simple tomato soup?",
    "code": "Write a Python class for a bank account, with deposit and withdraw methods.",
    "editing prose": f"Repeat this, with museum in place of library.\n\n{_NOTICE}",
    "editing code": (
        f"Rename `result` to `totals` in this code. Reply with the code.\n\n{_FUNCTION}"
    ),
    "summary": f"Summarise this notice.\n\n{_NOTICE}",
}


class Decoding(NamedTuple):
    tokens_a_second: float
    drafted: int
    accepted: int
    token_ids: list[int]

    @classmethod
    def of(cls, output: RequestOutput) -> "Decoding":
        metrics, tokens = output.metrics, output.outputs[0].token_ids
        seconds = (metrics.finished_time or 0) - (metrics.first_token_time or 0)
        counts = metrics.num_draft_tokens, metrics.num_accepted_tokens
        return cls((len(tokens) - 1) / seconds, *counts, tokens)


def decode(llm: LLM, prompt: str, max_tokens: int, temperature: float = 0) -> Decoding:
    params = SamplingParams(max_tokens=max_tokens, min_tokens=2, temperature=temperature, seed=0)
    if llm._loaded.template.sources:
        return Decoding.of(llm.chat([{"role": "user", "content": prompt}], params)[0])
    return Decoding.of(llm.generate(prompt, params)[0])
