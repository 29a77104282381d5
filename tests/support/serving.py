"""A real server on a thread, and a model that says what a test tells it to."""

import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai

from checks import wait_until
from warmline.chat.conversation import Chat
from warmline.chat.turn import Turn
from warmline.runtime.options import Options
from warmline.server.app import DrainingServer, make_app
from warmline.server.catalog import ServedModel
from warmline.server.guard import Access
from warmline.server.service import Service, ServiceConfig

MODEL = "base"


@contextmanager
def serving(model, access=None, lora_dir=None, **options):
    options = Options(**options)
    config = ServiceConfig([ServedModel(str(model), [MODEL], options)], options, lora_dir)
    with serving_config(config, access) as server:
        yield server


@contextmanager
def serving_config(config, access=None):
    access = access or Access()
    with closing(Service(config)) as service, socket.create_server(("127.0.0.1", 0)) as listener:
        loaded = service.start()
        server = DrainingServer(
            make_app(service), access, 1, service.pool.fail_all, service.metrics.record_status
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        # Strict, so that each reply is checked against the SDK's own types.
        client = {
            "api_key": next(iter(access.users), "-"),
            "max_retries": 0,
            "_strict_response_validation": True,
        }
        try:
            with httpx.Client(base_url=url, timeout=60) as http:
                yield SimpleNamespace(
                    _loaded=loaded,
                    service=service,
                    listener=listener,
                    url=url,
                    http=http,
                    openai=openai.OpenAI(base_url=f"{url}/v1", **client),
                    anthropic=anthropic.Anthropic(base_url=url, **client),
                )
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving_process(*arguments):
    """`warmline serve`, and its address."""
    command = (sys.executable, "-m", "warmline", "serve", *arguments, "--port", "0")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(line for line in process.stderr if "Serving" in line).split()[-1]
        finally:
            process.kill()


@contextmanager
def saying(host, text):
    """Makes the model reply with `text`, by biasing one token a step. Grammars still bind it."""
    loaded = host._loaded
    script = [*loaded.encode(text, add_special_tokens=False), *loaded.model_config.eos_tokens]
    scheduler = loaded.engine.scheduler
    make_step = scheduler.make_step

    def scripted(schedule, drafts):
        for sequence in (*scheduler.running, *scheduler.waiting):
            said = len(sequence.tokens) - sequence.settings.prompt_length
            sequence.logit_bias = {script[min(said, len(script) - 1)]: 1e4}
        entries, step = make_step(schedule, drafts)
        step.limits.clip(max=1, out=step.limits)
        return entries, step

    scheduler.make_step = scripted
    try:
        yield
    finally:
        del scheduler.make_step


def reply_to(llm, params, **fields):
    """In its parts, as a route would read it."""
    turn = Turn(llm._loaded, Chat(messages=[{"role": "user", "content": "Hi"}], **fields), params)
    (output,) = llm._loaded.run([turn.request])
    turn.read(output.outputs[0])
    return turn.replies[0]
