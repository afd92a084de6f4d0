"""The pages' addresses. All are relative, so that they hold under any mount or proxy."""

import re
from typing import Any
from urllib.parse import urlencode

from flask import request

#: One of the pages, with its query.
_PAGE = re.compile(r"[a-z-]*(\?[!-~]*)?")


def address(page: str, /, **parameters: Any) -> str:
    """As seen from another page. Parameters that are None or empty are left out."""
    query = urlencode({name: one for name, one in parameters.items() if one not in (None, "")})
    return f"{page}?{query}" if query else page


def root() -> str:
    """The way from this request's address to the overview."""
    return "../" * (request.path.count("/") - 1) or "./"


def here() -> str:
    page = address(request.path[1:], **request.args)
    return page if _PAGE.fullmatch(page) else ""


def checked(page: str | None, otherwise: str) -> str:
    """An address that came with a request must not lead to another site."""
    return page if page is not None and _PAGE.fullmatch(page) else otherwise
