"""`python serve_wheel.py WHEEL MODEL` installs a wheel in a new environment, and chats with its server.

Nothing but that environment is on the PATH, so no compiler is.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

QUESTION = {"role": "user", "content": "What is the capital of France?"}


def ask(url):
    body = json.dumps({"messages": [QUESTION], "max_tokens": 16, "temperature": 0}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def serve_and_ask(model, environment):
    command = ["truestep", "serve", model, "--port", "0"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if "Serving on " in line:
                    return ask(line.partition("Serving on ")[2].split()[0])
            sys.exit("The server ended before it served")
        finally:
            server.terminate()
            server.communicate()


def main(wheel, model):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True, symlinks=True)
        environment = os.environ | {"PATH": f"{folder}/bin", "PYTHONPATH": ""}
        install = ["pip", "install", "--quiet", "--only-binary", ":all:", wheel]
        subprocess.run(install, env=environment, check=True)
        size = sum(file.stat().st_size for file in Path(folder, "lib").rglob("*") if file.is_file())
        print(f"Installed: {size / 1e6:.0f} MB")
        answer = serve_and_ask(model, environment)
    print(answer)
    if "Paris" not in answer:
        sys.exit("The answer is wrong")


if __name__ == "__main__":
    main(*sys.argv[1:])
