#!/usr/bin/env bash
# `versions.sh WHEEL [PYTEST FLAGS]` tests a wheel beside the lowest, then the highest, versions of its
# dependencies that pyproject.toml allows. It needs uv.
set -euo pipefail
wheel=$(realpath "$1")
shift
cd "$(dirname "$0")/../.."
unset PYTHONPATH

# Between them, these reach every dependency.
tests=(
  tests/golden/test_golden.py
  tests/checkpoints/test_gguf.py
  tests/cli
  tests/engine/test_grammar.py
  tests/fleet/test_gateway.py
  tests/server/test_{bad_requests,connections,images,reference,status}.py
  tests/text/test_{tokenizer,vision}.py
)
references=(fastapi httpx hypothesis jsonschema openai peft pytest sentencepiece "$(grep -o 'torch==[0-9.]*' pyproject.toml)")

failed=0
for resolution in ${RESOLUTIONS:-lowest-direct highest}; do
  folder=build/versions-$resolution
  uv venv --quiet --clear "$folder"
  export VIRTUAL_ENV=$PWD/$folder
  uv pip compile --quiet --resolution "$resolution" pyproject.toml >"$folder/pins.txt"
  uv pip install --quiet --constraint "$folder/pins.txt" "$wheel" "${references[@]}"
  uv pip install --quiet --no-deps trl # for its chat templates
  echo "$resolution: $(grep -o '^[^ #]*==[^ ]*' "$folder/pins.txt" | tr '\n' ' ')"
  CUDA_VISIBLE_DEVICES='' "$folder/bin/pytest" -q "${tests[@]}" "$@" || failed=1
done
exit $failed
