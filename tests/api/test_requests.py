import asyncio
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tiny
from checks import assert_idle, bits, cache_bytes, greedy, record_steps, rows_in
from warmline import LLM, AsyncLLM, ContextLengthError, EngineError, InputError, SamplingParams
from warmline.engine.request import RequestOptions

PROMPT = tiny.random_tokens(random.Random(0), 64)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5] * 512, "512 tokens"),
        ("x" * 10**7, "characters"),
        ([tiny.VOCABULARY], "outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        ([1.5], "token ids"),
        (b"bytes", "token ids"),
        (None, "token ids"),
        ("\ud800", "Unicode"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_by_name(llm, prompt, cause):
    with pytest.raises(InputError, match=f"prompt 1: .*{cause}"):
        llm.generate(["fine", prompt])
    assert llm.generate("fine", greedy(2))[0].finished


def test_other_mistakes(llm):
    for name in ("tools", "chat_template_kwargs"):
        with pytest.raises(InputError, match=f"{name} must"):
            llm.chat([{"role": "user", "content": "Hi"}], **{name: 5})
    with pytest.raises(InputError, match="2 prompts but 1"):
        llm.generate(["a", "b"], [greedy(1)])
    with pytest.raises(InputError, match="logit_bias"):
        llm.generate("a", greedy(1, logit_bias={10**6: 1}))
    with pytest.raises(InputError, match="images"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
    llm.close()
    with pytest.raises(InputError, match="closed"):
        llm.generate("a")


def test_forms_of_prompts(llm):
    forms = [[5, 6], [[5, 6]], np.array([[5, 6]]), {"prompt_token_ids": [5, 6]}, iter([(5, 6)])]
    assert [llm.generate(form, greedy(1))[0].prompt_token_ids for form in forms] == [[5, 6]] * 5
    assert llm.generate([]) == []


def test_each_row_ends_at_its_own_limit(llama):
    with LLM(llama, max_model_len=80, num_scheduler_steps=64) as llm:
        results = llm.generate([PROMPT, [5], [6], PROMPT], [greedy(n) for n in (99, 3, 50, 0)])
    assert [len(result.outputs[0].token_ids) for result in results] == [16, 3, 50, 0]
    assert {result.outputs[0].finish_reason for result in results} == {"length"}


def test_a_request_larger_than_the_cache_never_stalls(llama):
    with LLM(llama, kv_cache_memory_bytes=cache_bytes(llama, 5)) as llm:
        for result in llm.generate([PROMPT, PROMPT[::-1]], greedy(100)):
            assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (
                16,
                "length",
            )
        with pytest.raises(ContextLengthError, match="kv_cache_memory_bytes"):
            llm.generate(PROMPT * 2)


def test_a_wholly_cached_prompt_and_its_logprobs(llm):
    scored = llm.generate(PROMPT, greedy(5, prompt_logprobs=1))[0]
    warm = llm.generate(PROMPT, greedy(5))[0]
    assert (scored.num_cached_tokens, warm.num_cached_tokens) == (0, 48)
    assert warm.outputs == scored.outputs
    assert bits(llm.generate(PROMPT, greedy(5, prompt_logprobs=1))[0]) == bits(scored)
    assert scored.prompt_logprobs[0] is None
    assert all(t in row for t, row in zip(PROMPT[1:], scored.prompt_logprobs[1:], strict=True))


def test_a_prefix_is_computed_once_for_requests_that_arrive_together(llm):
    steps = record_steps(llm)
    llm.generate([[*PROMPT, 5], [*PROMPT, 6]], SamplingParams(n=3, max_tokens=1))
    assert rows_in(steps) == 64 + 6


def test_a_short_prompt_does_not_wait_for_a_long_one(llama):
    with LLM(llama, max_num_batched_tokens=16) as llm:
        long, short = llm.generate([PROMPT * 7, [5, 6]], greedy(3))
    assert short.metrics.finished_time < long.metrics.first_token_time


def test_everything_ends_at_a_stop_inside_a_run_of_rounds(llama):
    with LLM(llama, num_scheduler_steps=32) as llm:
        letters = dict.fromkeys(llm._loaded.encode("a b c d e f g the and"), 100)
        params = {"max_tokens": 30, "seed": 0, "logprobs": 0, "logit_bias": letters}
        (whole,) = llm.generate(PROMPT, SamplingParams(**params))[0].outputs
        stop = whole.text[12:18]
        (cut,) = llm.generate(PROMPT, SamplingParams(**params, stop=stop))[0].outputs
        token = whole.token_ids[4]
        (ended,) = llm.generate(PROMPT, SamplingParams(**params, stop_token_ids=[token]))[0].outputs
    assert (cut.text, cut.stop_reason) == (whole.text[: whole.text.index(stop)], stop)
    assert len(cut.token_ids) < 20
    assert cut.logprobs == whole.logprobs[: len(cut.token_ids)]
    assert ended.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
    assert (ended.finish_reason, ended.stop_reason) == ("stop", token)


def test_streamed_equals_unstreamed(llama):
    params = SamplingParams(max_tokens=40, n=2, seed=3, stop="e t", logprobs=1, prompt_logprobs=0)
    with LLM(llama, num_scheduler_steps=3, max_num_batched_tokens=20) as llm:
        chunks = list(llm.stream(PROMPT, params))
        (whole,) = llm.generate(PROMPT, params)
    assert [chunk.finished for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[0].prompt_logprobs == whole.prompt_logprobs
    for reply in whole.outputs:
        parts = [part for chunk in chunks for part in chunk.outputs if part.index == reply.index]
        assert "".join(part.text for part in parts) == reply.text
        assert [row for part in parts for row in part.logprobs] == reply.logprobs
        assert parts[-1].finish_reason == reply.finish_reason


def test_leaving_a_stream_cancels_it(smollm):
    stream = smollm.stream("Count:", greedy(8000))
    next(stream)
    stream.close()
    assert_idle(smollm)


def test_an_exception_in_a_step_fails_its_requests_and_the_engine_recovers(llm, monkeypatch):
    expected = llm.generate(PROMPT, greedy(5))[0].outputs
    with monkeypatch.context() as patch:
        patch.setattr(llm._loaded.engine.backend, "submit", lambda step: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            llm.generate([PROMPT, "b"], greedy(5))
    assert llm.generate(PROMPT, greedy(5))[0].outputs == expected
    assert_idle(llm)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_row_that_overflows_harms_no_other(gpt2, tmp_path, dtype):
    folder = tiny.save_gpt2(tmp_path, tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    tensors["transformer.wte.weight"][402] = 3e38
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, dtype=dtype, enable_prefix_caching=False) as llm:
        params = greedy(40, logprobs=1, logit_bias={402: -100})
        (expected,) = llm.generate([5, 6], params)
        good, bad = llm._loaded.requests([[5, 6], [402] * 30], params, None, RequestOptions())
        events = []
        llm._loaded.engine.submit([bad], events.append)
        assert [*map(bits, llm._loaded.run([good]))] == [bits(expected)]
        assert "not finite" in str(events[0])
        assert bits(llm.generate([5, 6], params)[0]) == bits(expected)  # in the blocks that it left


def test_threads_share_one_engine(llm):
    prompts = [[token] for token in range(5, 25)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: llm.generate(prompt, greedy(30))[0], prompts))
    assert [*map(bits, together)] == [*map(bits, llm.generate(prompts, greedy(30)))]


def test_asyncio(llama, llm):
    messages = [{"role": "user", "content": "Hi"}]
    (expected,) = llm.chat(messages, greedy(20))[0].outputs

    async def main():
        async with AsyncLLM(llama) as model:
            one, two = await asyncio.gather(*(model.chat(messages, greedy(20)) for _ in "12"))
            assert one[0].outputs == two[0].outputs == [expected]
            pieces = [chunk.outputs[0].text async for chunk in model.stream(messages, greedy(20))]
            assert "".join(pieces) == expected.text

            task = asyncio.create_task(model.generate(["a"] * 100, greedy(500, n=100)))
            while not model._loaded.engine.scheduler.running:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])
            assert_idle(model)

    asyncio.run(main())


def test_a_forgotten_model_stops_its_thread(llama):
    before = threading.active_count()
    LLM(llama).generate("a", greedy(1))
    gc.collect()
    assert threading.active_count() <= before
