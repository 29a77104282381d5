#!/usr/bin/env bash
# Sends requests generated from /openapi.json to a server of its own, with a tiny model. Fails on a
# 5xx, a failure in mid-stream or a traceback. Needs the test tools on the path, and schemathesis,
# which SCHEMATHESIS can name if it is in another environment. Arguments go to `schemathesis run`.
set -euo pipefail
cd "$(dirname "$0")/.."

files=$(mktemp -d)
finish() {
  [[ -z ${server-} ]] || { kill "$server" && wait "$server"; } || true
  rm -rf "$files"
}
trap finish EXIT
export HF_HUB_OFFLINE=1 XDG_CACHE_HOME=$files/cache XDG_DATA_HOME=$files/data
unset WARMLINE_API_KEY
python -c 'import pathlib, sys, tiny; tiny.save_llama(pathlib.Path(sys.argv[1]))' "$files/model"
cd "$files"
mkdir adapters

cat >hooks.py <<'PYTHON'
import random

import schemathesis

NAMES = {"model", "session_id", "previous_response_id", "adapter"}
VALID = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "max_output_tokens": 4}


@schemathesis.hook
def map_body(context, body):
    """One bad field hides the rest, so most bodies keep only a few of theirs."""
    if not isinstance(body, dict) or (chance := random.Random(ascii(body))).random() < 0.2:
        return body
    names = sorted(body.keys() - NAMES)
    kept = {*chance.sample(names, min(3, len(names))), "prompt", "input", "tokens"}
    return VALID | {name: body[name] for name in names if name in kept}


@schemathesis.check
def stream_did_not_fail(context, response, case):
    assert not any(kind in response.content for kind in (b'"api_error"', b'"server_error"'))
PYTHON

warmline serve model --port 0 --threads 1 --state-dir state --lora-dir adapters 2>log &
server=$!
until url=$(grep -so 'http://127.0.0.1:[0-9]*' log); do
  kill -0 "$server" || { cat log; exit 1; }
  sleep 0.2
done

status=0
SCHEMATHESIS_HOOKS=hooks.py "${SCHEMATHESIS:-schemathesis}" run "$url/openapi.json" \
  --checks not_a_server_error,stream_did_not_fail --phases coverage,fuzzing --continue-on-failure \
  --suppress-health-check all --warnings off --request-timeout 60 "$@" || status=$?
if grep -q Traceback log || ! kill -0 "$server"; then
  cat log
  exit 1
fi
exit $status
