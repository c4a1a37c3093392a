"""The pages at `/` and `/docs`. They hold no data, so they need no key: their scripts ask for it."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGES = {"index.html": "/", "docs.html": "/docs"}
_HEADERS = {
    # Trusted types make the browser refuse any script that would parse text as HTML.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

_FILES = {
    _PAGES.get(file.name, f"/static/{file.name}"): (file, _TYPES[kind])
    for file in files(__name__).iterdir()
    if (kind := file.name.rpartition(".")[2]) in _TYPES
}
PAGE_PATHS = frozenset(_FILES)


def page_routes() -> list[BaseRoute]:
    return [_route(path, file.read_bytes(), media_type) for path, (file, media_type) in _FILES.items()]


def _route(path: str, content: bytes, media_type: str) -> Route:
    async def send_file(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, send_file, include_in_schema=False)
