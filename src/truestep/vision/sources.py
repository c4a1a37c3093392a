"""Where a request's images may come from: data URLs, one folder, and listed hosts."""

import binascii
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from truestep.errors import ConfigError, InvalidRequestError
from truestep.vision.downloads import Downloader, check_size
from truestep.vision.pictures import starts_like_image

_SCHEME = re.compile(r"(data|file):|([a-z][a-z0-9+.-]{0,30})://", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_LONGEST_PATH = 4096


class MediaSources:
    """Reads what a reference points to, if the operator allows it. Any number of threads may share one.

    `any_path` lifts the rule on local files, for a caller who owns the machine.
    """

    def __init__(
        self,
        root: Path | None,
        allowed_domains: Sequence[str],
        max_bytes: int,
        timeout: float,
        any_path: bool = False,
    ) -> None:
        if root is not None and not root.is_dir():
            raise ConfigError(f"--media-root must be a folder, and {root} is not one")
        self._root = root and root.resolve()
        self._any_path = any_path
        self._max_bytes = max_bytes
        self._downloader = Downloader(allowed_domains, max_bytes, timeout)

    def read(self, reference: str, allow_bare_base64: bool = False) -> bytes:
        """The bytes behind a data URL, a path, or a file, http or https URL. Blocks while it reads."""
        if not isinstance(reference, str) or not reference:
            raise InvalidRequestError("an image must be given as a data URL, a URL or a path")
        found = _SCHEME.match(reference)
        match found and (found[1] or found[2]).lower():
            case "data":
                return self._from_data_url(reference)
            case "http" | "https":
                return self._downloader.get(reference)
            case "file":
                return self._from_path(_path_of(reference))
            case None if allow_bare_base64 and _is_base64(reference):
                return self._from_base64(reference)
            case None:
                return self._from_path(reference)
            case scheme:
                raise InvalidRequestError(f"an image URL must be data, file, http or https, not {scheme}")

    def _from_data_url(self, url: str) -> bytes:
        header, comma, payload = url.partition(",")
        if not comma:
            raise InvalidRequestError("a data URL must look like data:image/png;base64,<data>")
        if header.lower().rstrip().endswith(";base64"):
            return self._from_base64(unquote(payload))
        data = unquote_to_bytes(payload.encode(errors="replace"))
        check_size(len(data), self._max_bytes)
        return data

    def _from_base64(self, text: str) -> bytes:
        digits = _base64_digits(text)
        check_size(len(digits) * 3 // 4, self._max_bytes)
        try:
            return _decode_base64(digits)
        except binascii.Error as error:
            raise InvalidRequestError(f"the image is not valid base64: {error}") from None

    def _from_path(self, name: str) -> bytes:
        if self._root is None and not self._any_path:
            raise InvalidRequestError(
                "local image files are not allowed: send a data URL, or start the server with --media-root"
            )
        if len(name) > _LONGEST_PATH:
            raise InvalidRequestError("the image is too long for a path: base64 must be sent as a data URL")
        try:
            path = Path(os.path.realpath((self._root or Path()) / name))
            base = Path(path.anchor) if self._any_path or self._root is None else self._root
            # This comes before any attempt to open it, so the answer is the same whether or not it exists.
            if not path.is_relative_to(base):
                raise InvalidRequestError(f"the image path {name!r:.200} is outside --media-root")
            descriptor = _open_below(base, path.relative_to(base))
            try:
                status = os.fstat(descriptor)
                if not stat.S_ISREG(status.st_mode):
                    raise InvalidRequestError(f"the image path {name!r:.200} is not a regular file")
                check_size(status.st_size, self._max_bytes)
                with open(descriptor, "rb", closefd=False) as file:
                    return file.read(status.st_size)
            finally:
                os.close(descriptor)
        except InvalidRequestError:
            raise
        except (OSError, ValueError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not a valid path"
            raise InvalidRequestError(f"cannot read the image file {name!r:.200}: {cause}") from None


def _open_below(base: Path, relative: Path) -> int:
    """Follows no link: one that is met now was put there after the path was checked, or is part of a loop."""
    folder_flags = os.O_DIRECTORY | getattr(os, "O_PATH", os.O_RDONLY)
    folder = os.open(base, folder_flags)
    try:
        for name in relative.parent.parts:
            parent, folder = folder, os.open(name, folder_flags | os.O_NOFOLLOW, dir_fd=folder)
            os.close(parent)
        # Without O_NONBLOCK, opening a pipe would wait for a writer.
        return os.open(relative.name or ".", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    finally:
        os.close(folder)


def _path_of(url: str) -> str:
    if not (match := re.fullmatch(r"file:(?://(?:localhost)?)?(/(?!/).*)", url, re.IGNORECASE | re.DOTALL)):
        raise InvalidRequestError("a file URL must look like file:///folder/image.png")
    return unquote(match[1])


def _is_base64(text: str) -> bool:
    """Its alphabet cannot tell it from a path (every JPEG starts with `/9j/`), but its content can."""
    if len(text) > _LONGEST_PATH:
        return True
    try:
        return starts_like_image(_decode_base64(_base64_digits(text)))
    except binascii.Error:
        return False


def _base64_digits(text: str) -> bytes:
    """Clients wrap lines, drop the padding and use either alphabet."""
    return text.encode(errors="replace").translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")


def _decode_base64(digits: bytes) -> bytes:
    return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
