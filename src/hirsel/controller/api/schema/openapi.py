"""This module makes the OpenAPI document from the route table and the types that it names."""

from __future__ import annotations

from functools import cache
from typing import Any

import msgspec

import hirsel
from hirsel.controller.api.schema.lookup import type_named
from hirsel.model.routes import PUBLIC, Route

Json = dict[str, Any]

_ABOUT = (
    "JSON on the pool's Unix socket, where the kernel names the caller, and under TLS with a token. "
    "Within /v1, fields and routes are added, and never renamed or removed. An unknown reading is null."
)
_EXAMPLES = {
    "job": "1",
    "node": "gpu-1",
    "offering": "small",
    "reservation": "r1",
    "lease": "L1",
    "user": "default",
    "token": "0a1b",
}
_FAILURES = {
    "400": "A wrong call, or a request that can never be met",
    "401": "The caller is not known",
    "403": "The caller may not do that",
    "404": "There is no such thing",
    "409": "Not in its present state",
    "413": "The request is too large",
    "500": "Hirsel failed",
    "503": "The pool or a node does not answer",
    "507": "The pool could not write to its disk, so nothing changed",
}


@cache
def document() -> Json:
    routes = [(tag, route) for tag, group in PUBLIC.items() for route in group]
    names = ["Failure", *(name for _, route in routes for name in (route.request, route.answer) if name)]
    types = [type_named(name) for name in names]
    references, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(names, references, strict=True))
    paths: dict[str, Json] = {}
    for tag, route in routes:
        described = _describe(route, schema_of, schemas)
        paths.setdefault(route.path, {})[route.method.lower()] = {"tags": [tag]} | described
    failures = {code: {"description": text} | _json(schema_of["Failure"]) for code, text in _FAILURES.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hirsel", "version": hirsel.__version__, "description": _ABOUT},
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "responses": failures,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: Json) -> Json:
    return {"content": {"application/json": {"schema": schema}}}


def _describe(route: Route, schema_of: dict[str, Json], schemas: dict[str, Json]) -> Json:
    text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    binary = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
    other = binary if route.binary or route.method == "POST" else text
    answer = _json(schema_of[route.answer]) if route.answer else other
    described: Json = {
        "operationId": route.summary.lower().replace(",", "").replace(" ", "_"),
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": example}
            for name, example in _EXAMPLES.items()
            if f"{{{name}}}" in route.path
        ],
        "responses": {"200": {"description": "Done"} | answer}
        | {code: {"$ref": f"#/components/responses/{code}"} for code in _FAILURES},
    }
    fields = schemas[route.request]
    if route.method == "GET":
        described["parameters"] += [
            {"name": name, "in": "query", "schema": schema} for name, schema in fields["properties"].items()
        ]
    elif route.binary:
        described["requestBody"] = {"required": True} | binary
    elif route.request != "Nothing":
        described["requestBody"] = {"required": bool(fields["required"])} | _json(schema_of[route.request])
    return described
