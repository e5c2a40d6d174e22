"""Results that show themselves in a notebook, and are an ordinary string or path anywhere else."""

import html
from pathlib import Path
from typing import Any


class Text(str):
    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))


class ReportPath(type(Path())):  # type: ignore[misc]
    """A path that is derived from it, such as its parent, is of this class too, and shows nothing."""

    def _repr_html_(self) -> str | None:
        if self.suffix.lower() not in (".html", ".htm") or not self.is_file():
            return None
        page = html.escape(self.read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:80vh;border:0"></iframe>'

    def _repr_png_(self) -> bytes | None:
        return self.read_bytes() if self.suffix.lower() == ".png" and self.is_file() else None
