"""The batch is shared among callers, however many sequences each has brought."""

from queue import SimpleQueue

import pytest

from checks import assert_idle, cache_bytes, greedy
from tuning import save_adapter
from warmline import LLM
from warmline.engine.request import RequestOptions

PROMPT = [5, 6, 7]


def finishing_order(llm, *callers):
    """The first caller's requests start, and the others' come during its first step.

    Gives the caller of each sequence, in the order in which they ended.
    """
    engine, ended, outputs = llm._loaded.engine, [], SimpleQueue()
    caller_of = {
        choice.sequence: index
        for index, requests in enumerate(callers)
        for request in requests
        for choice in request.choices
    }
    remove, submit, steps = engine.scheduler.remove, engine.backend.submit, []

    def counting(step):
        for requests in callers[1:] if not steps else ():
            engine.submit(requests, outputs.put)
        steps.append(step)
        submit(step)

    engine.backend.submit = counting
    engine.scheduler.remove = lambda sequence: (ended.append(caller_of[sequence]), remove(sequence))
    engine.submit(callers[0], outputs.put)
    assert all(outputs.get(timeout=60).finished for requests in callers for _ in requests)
    assert_idle(llm)
    return ended


def call(llm, params, prompts=1, adapter=None):
    return llm._loaded.requests([PROMPT] * prompts, params, adapter, RequestOptions())


def test_a_user_with_many_calls_does_not_keep_another_out(llama):
    with LLM(llama, max_num_seqs=4, num_scheduler_steps=1, threads=1) as llm:
        many, (other,) = [call(llm, greedy(8)) for _ in range(24)], call(llm, greedy(2))
        other.assign_to("ada")
        assert finishing_order(llm, *many, [other]).index(24) <= 4


@pytest.mark.parametrize(("prompts", "n"), [(1, 32), (32, 1), (4, 8)])
def test_a_small_call_gets_the_next_free_slot(llama, prompts, n):
    with LLM(llama, max_num_seqs=4, num_scheduler_steps=1, threads=1) as llm:
        large, small = call(llm, greedy(8, n=n), prompts), call(llm, greedy(2))
        assert finishing_order(llm, large, small).index(1) <= 4


def test_small_calls_never_take_a_large_ones_last_slot(llama):
    with LLM(llama, max_num_seqs=2, num_scheduler_steps=1, threads=1) as llm:
        small = [call(llm, greedy(4)) for _ in range(20)]
        assert finishing_order(llm, call(llm, greedy(4, n=6)), *small)[:14].count(0) == 6


def test_the_caller_with_the_most_sequences_is_preempted_first(llama):
    options = {"kv_cache_memory_bytes": cache_bytes(llama, 12), "num_scheduler_steps": 1}
    with LLM(llama, threads=1, **options) as llm:
        large, small = call(llm, greedy(60, n=6)), call(llm, greedy(60))
        finishing_order(llm, large, small)
    assert large[0].metrics.num_preemptions > small[0].metrics.num_preemptions == 0


def test_a_sequence_with_a_lora_slot_stays_in_line_however_many_pass_it(llama, tmp_path):
    adapters = {n: save_adapter(llama, tmp_path / n, size=s) for n, s in (("a", 0.2), ("b", 0.3))}
    options = {"max_num_seqs": 2, "max_loras": 1, "max_cpu_loras": 1, "num_scheduler_steps": 1}
    with LLM(llama, threads=1, lora_modules=adapters, **options) as llm:
        # The last of these takes the one slot, and then waits behind all who need another.
        mixed = call(llm, greedy(4), prompts=4, adapter=["a", "a", "b", "a"])
        others = [call(llm, greedy(2), adapter="b") for _ in range(8)]
        assert len(finishing_order(llm, mixed, *others)) == 12
