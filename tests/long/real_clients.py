"""Real clients run a tool loop of ten turns, unchanged. Prints how much the cache served.

It installs nothing. Give it a Python that has langchain, langchain-openai, langchain-anthropic,
litellm, pydantic-ai and openai-agents, and the programs of Codex CLI and Claude Code. It runs only
in a network namespace with nothing but loopback:

    unshare -rn sh -c 'ip link set lo up && python tests/long/real_clients.py MODEL
        --template FILE --python venv/bin/python --codex bin/codex --claude bin/claude'

With a Qwen3 or Qwen3.5 chat template, MODEL is a folder that gives only its ChatML tokenizer. A
tiny random model then follows a script: a thought, a line of text, and a sum to work out. With no
template, MODEL itself, a folder or a GGUF file, answers, in a LangChain loop.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import tokenizers

import tiny
from families import FULL, RECURRENT, save_family
from serving import MODEL, saying, serving
from warmline.engine.step import BLOCK_TOKENS

TURNS, CONTEXT = 10, 65536
ANSWER = "All nine sums are done."
FRAMEWORKS = [
    *("langchain/chat", "langchain/responses", "langchain/messages"),
    *("litellm/chat", "litellm/messages"),
    *("pydantic_ai/chat", "pydantic_ai/responses", "pydantic_ai/messages"),
    *("openai_agents/chat", "openai_agents/responses"),
]
# What each coding agent says when it knows an error for an overflow.
OVERFLOW_WORDS = {"codex": "ran out of room", "claude": "Prompt is too long"}
LITELLM_FILES = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
    *("BLOG_POSTS", "POLICY_TEMPLATES"),
)
OFFLINE = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_FILES},
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL": "1",
    **dict.fromkeys(("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"), "1"),
    "DO_NOT_TRACK": "1",
}
CODEX_ONLINE_FEATURES = (
    *("apps", "plugins", "remote_plugin", "plugin_sharing", "in_app_updates", "daemon_updates"),
    *("daemon_auto_start", "api_key_model_discovery", "model_catalog_lookup", "browser_use"),
    *("computer_use", "image_generation", "system_proxy_fallback", "unbounded_connection_retries"),
)
CODEX_CONFIG = """
model = "{model}"
model_provider = "warmline"
model_context_window = {context}
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
model_providers.warmline = {{ name = "Warmline", base_url = "{url}/v1", env_key = "DUMMY_KEY" }}
"""


def save_model(folder, template, tokenizer):
    """A recurrent one under Qwen3.5's template, as the real model is."""
    vocabulary = tokenizers.Tokenizer.from_file(str(tokenizer / "tokenizer.json"))
    fields = {
        "vocab_size": vocabulary.get_vocab_size(),
        "eos_token_id": vocabulary.token_to_id("<|im_end|>"),
        "max_position_embeddings": CONTEXT,
        "hidden_size": 16,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    if "<function=" in template:
        save_family("qwen3_5", folder, num_hidden_layers=2, layer_types=[RECURRENT, FULL], **fields)
    else:
        save_family("qwen3", folder, num_hidden_layers=1, **fields)
    shutil.copy(tokenizer / "tokenizer.json", folder)
    tiny.edit_json(folder / "tokenizer_config.json", bos_token=None, eos_token="<|im_end|>")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def call_of(client, amount):
    command = f"expr 73000 + {amount}"
    if client == "codex":
        return "exec_command", {"cmd": command}
    if client == "claude":
        return "Bash", {"command": command, "description": "Add two numbers"}
    return "add", {"start": 73000, "amount": amount, "note": "Größe"}


def scripted_reply(client, turn, template, prompt):
    opening = "" if prompt.endswith("<think>\n") else "<think>\n"
    thought = f"{opening}This is step {turn}, so I should work out the next sum.\n</think>\n\n"
    thought = "" if prompt.rstrip().endswith("</think>") else thought
    if turn == TURNS:
        return thought + ANSWER
    name, arguments = call_of(client, turn)
    if "<function=" not in template:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{thought}Adding.\n<tool_call>\n{call}\n</tool_call>"
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"{thought}Adding.\n\n<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@contextmanager
def following_script(server, client, template):
    """Gives the requests, which must come one at a time. With no template, there is no script."""
    loaded, requests, speaking = server._loaded, [], ExitStack()
    make = loaded.request

    def scripted(*arguments, **keywords):
        requests.append(request := make(*arguments, **keywords))
        if template:
            speaking.close()
            reply = scripted_reply(client, min(len(requests), TURNS), template, request.prompt)
            speaking.enter_context(saying(server, reply))
        return request

    loaded.request = scripted
    with speaking:
        yield requests
    del loaded.request


def command_of(client, programs, url, home):
    """With the further environment that it needs."""
    if client == "codex":
        (home / ".codex").mkdir()
        config = CODEX_CONFIG.format(model=MODEL, context=CONTEXT, url=url)
        config += "".join(f"features.{name} = false\n" for name in CODEX_ONLINE_FEATURES)
        (home / ".codex/config.toml").write_text(config)
        flags = ("--skip-git-repo-check", "--sandbox", "read-only")
        return [programs.codex, "exec", *flags, "-"], {"DUMMY_KEY": "none"}
    if client == "claude":
        flags = ("--model", MODEL, "--permission-mode", "default", "--allowedTools", "Bash(expr *)")
        where = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "none"}
        return [programs.claude, "-p", *flags], where
    return [programs.python, Path(__file__).with_name("framework_loops.py"), client, url], {}


def launch(client, programs, url, question):
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as work:
        command, more = command_of(client, programs, url, Path(home))
        return subprocess.run(
            command,
            cwd=work,
            env={"HOME": home, "PATH": "/usr/bin:/bin", **OFFLINE, **more},
            input=question,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
            check=False,
        )


def run(client, programs, server, template):
    """Prints a row, and returns whether the client did all that it should."""
    server._loaded.engine.scheduler.kv_cache.reset_prefix_cache()
    with following_script(server, client, template) as requests:
        ran = launch(client, programs, server.url, "Count up from 73000.")
    if programs.prompts:
        name = client.replace("/", "-")
        (programs.prompts / f"{name}.json").write_text(json.dumps([r.prompt for r in requests]))
    is_whole = not ran.returncode and len(requests) == TURNS
    if is_whole and template:
        results = (str(73000 + n) for n in range(1, TURNS))
        is_whole = ANSWER in ran.stdout and all(each in requests[-1].prompt for each in results)
    if not is_whole:
        print(f"{client} failed after {len(requests)} requests:", ran.stdout[-1500:], flush=True)
        return False
    recomputed = report(client, requests)
    if client in OVERFLOW_WORDS:  # the frameworks' own errors are checked in their loops
        said = launch(client, programs, server.url, "1" * (CONTEXT + 1)).stdout
        if OVERFLOW_WORDS[client] not in said:
            print(f"{client} did not know an overflow:", said[-600:], flush=True)
            return False
        print(f"{client} knew an overflow", flush=True)
    return recomputed <= BLOCK_TOKENS


def report(client, requests):
    """Returns the most tokens of one prompt that the next turn computed again."""
    sent = [len(request.prompt_tokens) for request in requests]
    cached = [request.choices[0].sequence.cached_tokens for request in requests]
    recomputed = max(0, *(old - hit for old, hit in zip(sent, cached[1:], strict=False)))
    shares = f"{sum(cached) / sum(sent):9.1%} {sum(cached[1:]) / sum(sent[1:]):9.1%}"
    print(f"{client:24} {sum(sent):9,} {shares} {recomputed:11}", flush=True)
    return recomputed


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "--template", "--python", "--codex", "--claude"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--only", nargs="+", default=[""], help="clients whose names start so")
    parser.add_argument("--prompts", type=Path, help="a folder for each client's prompts")
    given = parser.parse_args()
    if Path("/proc/self/net/route").read_text().splitlines()[1:]:
        sys.exit("this network has routes beyond loopback; see the top of this file")
    clients = FRAMEWORKS if given.python else []
    clients = [*clients, *(name for name in ("codex", "claude") if getattr(given, name))]
    template = given.template and given.template.read_text()
    with tempfile.TemporaryDirectory() as folder:
        if template:
            model = save_model(Path(folder, "model"), template, given.model)
            options = {"dtype": "float32", "state_dir": Path(folder)}
        else:
            model, clients = given.model, ["real_model/chat"]
            options = {"max_model_len": 2048, **({"dtype": "bfloat16"} if model.is_dir() else {})}
        options |= {"threads": 1, "kv_cache_memory_bytes": 2**28, "disk_cache_bytes": 0}
        with serving(model, **options) as server:
            print(f"{'':24} {'prompts':>9} {'cached':>9} {'from 2nd':>9} {'recomputed':>11}")
            chosen = (client for client in clients if client.startswith(tuple(given.only)))
            passed = [run(client, given, server, template) for client in chosen]
    sys.exit(not (passed and all(passed)))


if __name__ == "__main__":
    main()
