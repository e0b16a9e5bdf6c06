"""Renders blocks: as HTML for the page, a file or a notebook, and as plain text for a terminal."""

import base64
import json
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from importlib import resources

from jinja2 import Environment, PackageLoader
from markupsafe import Markup, escape

from vlmcount_lab.charts import Chart, screen
from vlmcount_lab.display.blocks import Block, Pictures, Section, Table, Tile
from vlmcount_lab.display.overlays import to_data_uri

_TEMPLATES = Environment(loader=PackageLoader("vlmcount_lab.display"), autoescape=True, trim_blocks=True)
_TEMPLATES.filters |= {"kind": lambda block: type(block).__name__, "data_uri": to_data_uri}
_TEXT_WIDTH = 110

type TileAttributes = Callable[[Tile], Mapping[str, str]]  # the attributes of the button that opens a tile's case


def format_code_spans(text: object) -> Markup:
    """Escape `text`, and render each span between backticks as code."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


_TEMPLATES.filters["code_spans"] = format_code_spans


def render_screen_chart(chart: Chart) -> Markup:
    """The page's script draws it. In a file, `render_chart_scripts` provides that script."""
    box = Markup('<div class="scroll chart" role="img" tabindex="0" aria-label="{}"><div data-figure="{}"></div></div>')
    return box.format(chart.title, screen.to_json(chart))


def render_chart_scripts() -> Markup:
    from plotly.offline import get_plotlyjs

    return Markup(_TEMPLATES.get_template("chart_scripts.html").render(plotly=Markup(get_plotlyjs())))


def get_explorer_script() -> Markup:
    """The script element that defines <attention-explorer>."""
    directory = resources.files("vlmcount_lab.display") / "static"
    style, script = ((directory / name).read_text(encoding="utf-8") for name in ("explorer.css", "explorer.js"))
    return Markup(f"<script>(() => {{\nconst EXPLORER_STYLE = {json.dumps(style)};\n{script}}})();</script>")


def render_explorer_file(title: str, element: Markup) -> str:
    return _TEMPLATES.get_template("explorer.html").render(title=title, element=element, script=get_explorer_script())


def to_html(
    blocks: Sequence[Block],
    draw_chart: Callable[[Chart], Markup] = render_screen_chart,
    opener: TileAttributes | None = None,
) -> Markup:
    return Markup(_TEMPLATES.get_template("blocks.html").render(blocks=blocks, draw_chart=draw_chart, opener=opener))


def render_file(title: str, blocks: Sequence[Block]) -> str:
    """A self-contained page that makes no network requests."""
    return render_document(title, to_html(blocks))


def render_document(title: str, content: Markup) -> str:
    """Plotly's 5 MB are included only if `content` has a chart."""
    scripts = render_chart_scripts() if "data-figure=" in content else ""
    return _TEMPLATES.get_template("page.html").render(title=title, content=content, scripts=scripts)


def render_notebook(title: str, blocks: Sequence[Block]) -> str:
    """Notebooks run no scripts of ours, so charts are images. The classes keep dollar signs from being typeset."""
    content = to_html([Section(title, blocks)], render_static_chart)
    return str(Markup('<div class="tex2jax_ignore mathjax_ignore">{}</div>').format(content))


def render_static_chart(chart: Chart) -> Markup:
    from vlmcount_lab.charts import paper  # matplotlib is slow to import

    png = base64.b64encode(paper.draw_chart(chart).to_bytes("png", dpi=90)).decode()
    return Markup('<img src="data:image/png;base64,{}" alt="{}" style="max-width:100%">').format(png, chart.title)


def to_text(blocks: Sequence[Block]) -> str:
    """Omits charts, and sections that have nothing else."""
    return "\n".join(filter(None, map(_render_text, blocks))).strip("\n")


def _render_text(block: Block) -> str:
    match block:
        case str():
            return textwrap.fill(block, _TEXT_WIDTH)
        case Table():
            rows = [[str(cell) for cell in row] for row in (block.heading, *block.rows) if row]
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        case Pictures():
            return _render_text(Table((), [(tile.caption, tile.note) for tile in block.tiles if tile.note]))
        case Section(collapsed=False) if content := to_text(block.blocks):
            return f"\n{block.title}\n{content}"
    return ""
