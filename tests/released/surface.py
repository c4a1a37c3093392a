"""Describes the public surface of whichever truestep is on the path, through no inner module.

A description maps each subject to a list of facts, worded so that an addition only adds facts.
"""

import base64
import dataclasses
import inspect
import io
import os
import re
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from string import Template
from types import SimpleNamespace
from unittest import mock

import httpx
import typer
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import truestep

DATA = Path(__file__).parent / "data"
SERVER_KEY, GATEWAY_KEY = "server-key", "gateway-key"
CONTAINER_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__")


def exports():
    described = {}
    for name in truestep.__all__:
        thing = getattr(truestep, name)
        if not inspect.isclass(thing):
            described[name] = _signature(thing)
        elif issubclass(thing, Exception):
            described[name] = [f"base {base.__name__}" for base in thing.__mro__[1:-3]]
        elif dataclasses.is_dataclass(thing):  # the docs call their methods internal
            described[name] = [*_fields(thing), *_properties(thing)]
        else:
            described[name] = _properties(thing)
            for method, function in inspect.getmembers(thing, inspect.isfunction):
                is_made_by_users = method == "__init__" and name != "Stream"
                if not method.startswith("_") or is_made_by_users:
                    described[f"{name}.{method}"] = _signature(function)
                elif method in CONTAINER_METHODS:
                    described[name].append(f"has {method}")
    described["Engine(**settings)"] = _engine_settings()
    return described


def _signature(function):
    facts = ["async" if inspect.iscoroutinefunction(function) else "blocking"]
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            facts.append("**")
        elif parameter.name != "self":
            facts.append(parameter.name)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                facts.append(f"{parameter.name} at {position}")
            if parameter.default is not parameter.empty:
                facts.append(f"{parameter.name}={parameter.default!r}")
    return facts


def _fields(kind):
    for entry in dataclasses.fields(kind):
        yield entry.name
        if entry.default_factory is not dataclasses.MISSING:
            yield f"{entry.name}={entry.default_factory()!r}"
        elif entry.default is not dataclasses.MISSING:
            yield f"{entry.name}={entry.default!r}"


def _properties(kind):
    members = inspect.getmembers(kind, lambda member: isinstance(member, property))
    return [name for name, _ in members if not name.startswith("_")]


def _engine_settings():
    """An engine names every keyword that it does not know, before it loads anything."""
    flags = {parameter.name: parameter.default for parameter in _root_command().commands["serve"].params}
    keywords = flags | {"enable_updates": False, "no_such_setting": None}
    keywords.pop("model", None)
    try:
        truestep.Engine("unread", **keywords)
    except truestep.ConfigError as error:
        return sorted(keywords.keys() - set(re.findall(r"\w+", str(error).partition("named")[2])))
    raise AssertionError("an unknown setting was accepted")


def run_command(*arguments):
    """`python -m truestep` in this process. Gives the exit status."""
    with mock.patch.object(sys, "argv", ["truestep", *map(str, arguments)]):
        try:
            runpy.run_module("truestep", run_name="__main__")
        except SystemExit as end:
            return end.code


def _root_command():
    with mock.patch.object(typer.Typer, "__call__", autospec=True, return_value=0) as call:
        run_command("--help")
    return typer.main.get_command(call.call_args.args[0])


def commands():
    root = _root_command()
    return dict(
        _describe_command(root, "truestep", root.make_context("truestep", [], resilient_parsing=True))
    )


def _describe_command(command, path, root):
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        label = f"argument {arguments.index(parameter)}" if parameter in arguments else parameter.opts[-1]
        facts = [] if parameter in arguments else [*parameter.opts, *parameter.secondary_opts]
        usage, _ = parameter.get_help_record(root) or ("", "")
        choices = re.search(r"\w+(\|\w+)+", usage)
        facts += [f"choice {choice}" for choice in choices[0].split("|")] if choices else []
        facts += [f"variable {name}" for name in _variables(command, parameter, root)]
        if not parameter.required:
            facts.append(f"default {parameter.default!r}")
        if parameter.multiple or parameter.nargs == -1:
            facts.append("repeats")
        yield f"{path} {label}", facts
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _describe_command(subcommand, f"{path} {name}", root)


def _variables(command, parameter, root):
    """Those of the likely names that do reach the parameter."""
    usual = f"TRUESTEP_{parameter.name.upper()}"
    likely = [usual, f"{usual}S", usual.removesuffix("S")] if parameter.nargs == -1 else [usual]
    if parameter.multiple:
        likely.append(f"{usual}S")
    for name in dict.fromkeys([parameter.envvar] if parameter.envvar else likely):
        with mock.patch.dict(os.environ, {name: "1"}, clear=True), mock.patch("sys.stderr"):
            context = command.make_context(command.name, [], root, resilient_parsing=True)
        source = context.get_parameter_source(parameter.name)
        if source and source.name != "DEFAULT":
            yield name


@contextmanager
def fleet(model, folder):
    """An encoder, a server of the vision model, and a gateway that reads the released TOML file."""
    with ExitStack() as stack:

        def start(name, key, *arguments):
            return stack.enter_context(_serving(name, key, arguments, folder / f"{name}.log"))

        encoder = start("encoder", SERVER_KEY, model, "--threads=1")
        flags = ("--served-model-name=tiny", "--threads=1", "--kv-cache-tokens=2048")
        server = start("serve", SERVER_KEY, model, *flags, f"--encoder-url={encoder.base_url}")
        urls = {"SERVER": str(server.base_url).rstrip("/"), "ENCODER": str(encoder.base_url).rstrip("/")}
        config = folder / "gateway.toml"
        config.write_text(Template((DATA / "gateway.toml").read_text()).substitute(urls))
        gateway = start("gateway", GATEWAY_KEY, f"--config={config}", "--probe-timeout=120")
        _wait_for(lambda: gateway.get("/health").status_code == 200)
        yield SimpleNamespace(encoder=encoder, server=server, gateway=gateway)


@contextmanager
def _serving(name, key, arguments, log):
    command = [sys.executable, "-m", "truestep", name, *map(str, arguments), "--port=0"]
    environment = os.environ | {"TRUESTEP_API_KEY": key, "KEY_OF_THE_SERVER": SERVER_KEY}
    with log.open("wb") as output, subprocess.Popen(command, stderr=output, env=environment) as process:
        try:
            _wait_for(lambda: process.poll() is not None or re.search(r"Serving on \S+\n", log.read_text()))
            found = re.search(r"Serving on (\S+)", log.read_text())
            assert found, log.read_text()
            headers = {"Authorization": f"Bearer {key}"}
            with httpx.Client(base_url=found[1], headers=headers, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.kill()


def _wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def routes(servers):
    described = {}
    for role in ("server", "gateway"):
        document = getattr(servers, role).get("/openapi.json").json()
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                described |= _describe_route(f"{role} {method.upper()} {path}", operation, document)
    # An encoder has no OpenAPI document, and only servers of its own release read its other replies.
    described["encoder GET /health reply"] = list(servers.encoder.get("/health").json())
    for method, path in (
        ("GET", "/identity"),
        ("GET", "/metrics"),
        ("POST", "/encode"),
        ("PUT", "/adapters/0"),
    ):
        if servers.encoder.request(method, path).status_code not in (404, 405):
            described[f"encoder {method} {path}"] = []
    return described


def _describe_route(route, operation, document):
    described = {}
    for content in operation.get("requestBody", {}).get("content", {}).values():
        fields = list(_schema_fields(content["schema"], document))
        optional = [f"{name}?" for name, required in fields if not required]
        described[f"{route} request"] = sorted({*dict(fields), *optional})
    for media_type, content in operation["responses"]["200"]["content"].items():
        described[f"{route} reply {media_type}"] = sorted(dict(_schema_fields(content["schema"], document)))
    return described


def _schema_fields(schema, document, prefix="", parents=()):
    """The dotted name of each field at any depth, and whether it is required."""
    if not isinstance(schema, dict) or schema.get("$ref") in parents:
        return
    if "$ref" in schema:
        target = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield from _schema_fields(target, document, prefix, (*parents, schema["$ref"]))
    inner = [schema.get("items"), schema.get("additionalProperties")]
    for each in (*inner, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _schema_fields(each, document, prefix, parents)
    for name, field in schema.get("properties", {}).items():
        if not field.get("x-idle"):  # listed only to say that it does nothing
            yield prefix + name, name in schema.get("required", ())
            yield from _schema_fields(field, document, f"{prefix}{name}.", parents)


def metrics(servers):
    """After a chat about an image, since a label shows only once it has a value."""
    picture = io.BytesIO()
    Image.new("RGB", (40, 30)).save(picture, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    body = {"messages": messages, "max_tokens": 4, "ignore_eos": True}
    for stream in (True, False):  # so short a stream may not be measured
        servers.gateway.post("/v1/chat/completions", json=body | {"stream": stream}).raise_for_status()
    described = {}
    for role, client in vars(servers).items():
        for family in text_string_to_metric_families(client.get("/metrics").text):
            is_relayed = role == "gateway" and not family.name.startswith("truestep:gateway_")
            if not (is_relayed or family.name.endswith("_created")):
                labels = {f"label {label}" for sample in family.samples for label in sample.labels}
                described[f"{role} {family.name}"] = [family.type, *sorted(labels)]
    return described


def run_batch(servers, source, output):
    flags = ("--model=teacher", f"--api-key={GATEWAY_KEY}", "--concurrency=1")
    return run_command("batch", source, "-o", output, f"--url={servers.gateway.base_url}", *flags)
