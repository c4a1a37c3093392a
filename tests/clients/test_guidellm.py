"""The real guidellm completes a run."""

import json
import os
import subprocess
import sys

from tests.support.server import NAME


def test_a_short_run(api, tiny_model, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "--backend": f"kind=openai_http,target={api.url},model={NAME}",
        "--tokenizer": f"kind=huggingface_auto,model={tiny_model}",
        "--data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "--data-loader": "kind=pytorch,prefetch_factor=4",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--output": f"kind=json,path={report}",
    }
    command = [sys.executable, "-m", "guidellm", "run", "--disable-console-interactive"]
    command += [word for option in options.items() for word in option]
    settings = {"GUIDELLM__MAX_WORKER_PROCESSES": "1", "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    run = subprocess.run(command, env=os.environ | settings, cwd=tmp_path, capture_output=True, timeout=600)
    assert run.returncode == 0, (run.stdout + run.stderr).decode()
    [benchmark] = json.loads(report.read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [8] * 4
