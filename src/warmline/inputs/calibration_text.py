"""The text that int8 weights are calibrated on: a little of each kind that models are given."""

from datetime import datetime

from warmline.errors import InputError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import Tokenizer

DOCUMENT = """\
The ferry left the harbour at 6:45, twenty minutes late, and by noon the coast had sunk out of
sight. "We won't make it before dark," said the mate, who had been wrong only twice since 1998.
Tides are raised by the Moon and, to a lesser extent, by the Sun; where the sea floor narrows, their
range can pass 12 metres. Economists still disagree about whether the toll (about $3.50 a ton)
helped or harmed the towns upriver.

## Installation

1. Download the archive and run `tar -xzf tool.tar.gz`.
2. Set **PATH**, then see [the guide](https://example.org/docs/start.html).

```python
def merge(left: list[int], right: list[int]) -> list[int]:
    result = []
    while left and right:
        result.append(left.pop(0) if left[0] <= right[0] else right.pop(0))
    return result + left + right
```

for (size_t i = 0; i < n; ++i) { if (buf[i] == '\\n') lines++; }
SELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name;

Le marché ouvre tôt le samedi, et les pêcheurs y vendent ce qu'ils ont pris pendant la nuit.
Der Zug hatte Verspätung, deshalb mussten wir über eine Stunde auf dem Bahnsteig warten.
Mañana lloverá en el norte, así que conviene llevar paraguas.
Вчера мы долго гуляли по городу. 今天的天气很好，我们去公园散步吧。ありがとうございます。
"""  # noqa: RUF001

CONVERSATION = (
    {"role": "user", "content": "Hi! My bread keeps coming out dense. What am I doing wrong?"},
    {
        "role": "assistant",
        "content": "The usual cause is that the dough has not risen enough. Here are a few things "
        "to try:\n\n- Check that your yeast is still active.\n- Let the dough double in size, "
        "however long that takes.\n\nWould you like a simple recipe?",
    },
    {"role": "user", "content": "Yes. If 500 g of flour needs 70% water, how much is that? JSON."},
    {
        "role": "assistant",
        "content": 'Since $0.7 \\times 500 = 350$, you need:\n\n{"flour_g": 500, "water_g": 350}',
    },
)


def calibration_samples(
    tokenizer: Tokenizer, template: ChatTemplate, vocabulary: int, positions: int, by_line: bool
) -> list[list[int]]:
    """`by_line` is for encoders, whose texts are short, and so are largely special tokens."""
    if not tokenizer.is_present:
        return []
    try:
        chat = template.render(CONVERSATION, add_generation_prompt=False, now=datetime(2025, 1, 1))
    except InputError:
        chat = "\n\n".join(message["content"] for message in CONVERSATION)
    samples = [
        [token for token in tokenizer.encode(text) if token < vocabulary][:positions]
        for text in (filter(None, DOCUMENT.splitlines()) if by_line else (DOCUMENT, chat))
    ]
    return [sample for sample in samples if len(sample) > 1]
