"""Holding real requests and replies against the OpenAPI document."""

import json
import re

from jsonschema import Draft202012Validator

BROADCAST_ROUTES = {
    "/init_weight_transfer_engine",
    "/start_weight_update",
    "/update_weights",
    "/finish_weight_update",
}


class Reference:
    def __init__(self, api):
        self.api = api
        self.document = api.http.get("/openapi.json").json()
        self.unchecked = set(self.document["paths"])
        for schema in self.document["components"]["schemas"].values():
            schema.setdefault("additionalProperties", False)  # a field that the document omits is a fault

    def validator(self, schema):
        return Draft202012Validator({**schema, "components": self.document["components"]})

    def body_validator(self, path):
        content = self.document["paths"][path]["post"]["requestBody"]["content"]
        return self.validator(content["application/json"]["schema"])

    def check(self, path, body=None, status=200, method=None, content=None, **parameters):
        operations = self.document["paths"][path]
        [method] = [method] if method else operations
        operation = operations[method]
        reply = self.api.http.request(method, path.format(**parameters), json=body, content=content)
        assert reply.status_code == status, reply.text
        if status == 200:
            self.unchecked.discard(path)
            if body is not None:
                self.body_validator(path).validate(body)
        media = reply.headers["content-type"].partition(";")[0]
        validator = self.validator(operation["responses"][str(status)]["content"][media]["schema"])
        if media in ("text/event-stream", "application/x-ndjson"):
            events = re.findall(r"^(?:data: )?(\{.*)", reply.text, re.MULTILINE)
            assert events
            for event in events:
                validator.validate(json.loads(event))
        else:
            validator.validate(reply.text if media == "text/plain" else reply.json())
        return reply.text
