from checks import greedy, record_steps
from warmline import LLM

PROMPT = list(range(3, 43))


def test_decoding_sends_earlier_tokens_only_for_penalties(llama):
    with LLM(llama, num_scheduler_steps=1, speculative_model="none") as llm:
        steps = record_steps(llm)
        llm.generate([PROMPT, PROMPT[::-1]], [greedy(4), greedy(4, presence_penalty=0.5)])
    assert steps[-1].tokens.lengths.tolist() == [1, len(PROMPT) + 3]
