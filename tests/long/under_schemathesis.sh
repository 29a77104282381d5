#!/usr/bin/env bash
# Sends requests generated from /openapi.json to a server of its own, with several tiny models and
# users. Fails on a 5xx, a failure in mid-stream or a traceback. Needs the test tools on the path,
# curl, and schemathesis, which SCHEMATHESIS can name if it is in another environment. Arguments go to
# `schemathesis run`.
set -euo pipefail
cd "$(dirname "$0")/../support"

files=$(mktemp -d)
finish() {
  [[ -z ${server-} ]] || { kill "$server" && wait "$server"; } || true
  rm -rf "$files"
}
trap finish EXIT
export HF_HUB_OFFLINE=1 XDG_CACHE_HOME=$files/cache XDG_DATA_HOME=$files/data
unset WARMLINE_API_KEY
python -c 'import assortment, pathlib, sys; assortment.team_config(pathlib.Path(sys.argv[1]))' "$files"
PICTURE_URL=$(python -c 'import vision; print(vision.url_of(vision.picture(0)))')
export PICTURE_URL SCHEMATHESIS_HOOKS=$PWD/../long/schemathesis_hooks.py
cd "$files"

warmline serve --config team.yaml --port 0 --threads 1 --lora-dir adapters 2>log &
server=$!
until url=$(grep -so 'http://127.0.0.1:[0-9]*' log); do
  kill -0 "$server" || { cat log; exit 1; }
  sleep 0.2
done

# From a file, since a key given to schemathesis would replace the one that each request picks.
curl -sSf --noproxy '*' -H 'authorization: Bearer key-of-ada' -o openapi.json "$url/openapi.json"
status=0
"${SCHEMATHESIS:-schemathesis}" run openapi.json --url "$url" \
  --checks not_a_server_error,stream_did_not_fail --phases coverage,fuzzing --continue-on-failure \
  --suppress-health-check all --warnings off --request-timeout 60 "$@" || status=$?
for field in status user 'status=200.* model'; do # how far the requests got
  grep -oP " $field=\K\w+" log | sort | uniq -c | xargs echo "${field##* }:"
done
if grep -q Traceback log || ! kill -0 "$server"; then
  grep -v ' INFO ' log
  exit 1
fi
exit $status
