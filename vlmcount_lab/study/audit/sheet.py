"""An audit's contact sheet, as HTML and as CSV."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from PIL import Image

from vlmcount_lab.display import overlays, pages
from vlmcount_lab.remedies.record import format_count
from vlmcount_lab.study.audit.audit import Audit
from vlmcount_lab.study.audit.entries import Entry
from vlmcount_lab.study.report import worst
from vlmcount_lab.study.running.heatmaps import decode_heatmap
from vlmcount_lab.support import outputs
from vlmcount_lab.support.formatting import format_csv, format_probability

FILE_NAMES = ("audit.html", "audit.csv")
MAX_CARDS = 2000  # in audit.html, at about 20 KB each

_TEMPLATES = Environment(loader=PackageLoader("vlmcount_lab.study.audit"), autoescape=True, trim_blocks=True)
_TEMPLATES.filters |= {"format_count": format_count, "percent": format_probability}
_LABEL_SOURCES = {"data set": "data set", "sampled": "you, at random", "chosen": "you", None: None}


def render_cards(audit: Audit, entries: Sequence[Entry], action: str | None = None) -> Markup:
    """With `action`, each card is a button of the page."""
    style = (resources.files("vlmcount_lab.study.audit") / "static" / "cards.css").read_text(encoding="utf-8")
    cards = [(entry, _read_thumbnail(audit, entry), _render_heatmap(entry)) for entry in entries]
    return Markup(
        _TEMPLATES.get_template("cards.html").render(
            cards=cards,
            style=Markup(style),
            action=action,
            flagged_names=audit.flagged_names,
            shows_questions=len({entry.row.get("prompt") for entry in audit.entries}) > 1,
        )
    )


def render_file(audit: Audit) -> str:
    cards = render_cards(audit, audit.entries[:MAX_CARDS])
    content = _TEMPLATES.get_template("audit.html").render(
        audit=audit, summary=pages.to_html(audit.blocks()), cards=cards, max_cards=MAX_CARDS
    )
    return pages.render_document(audit.title, Markup(content))


def format_table(audit: Audit) -> str:
    """One line for each entry, in the sheet's order."""
    alternatives = list(dict.fromkeys(name for entry in audit.entries for name in entry.alternatives))
    heading = ["rank", "case", "question", "count", "view_counts", "agreement", "probability", "trust", "flagged"]
    lines: list[list[object]] = [
        [*heading, "true_count", "labelled_by", "check_label", "answer", *(f"with {name}" for name in alternatives)]
    ]
    for rank, entry in enumerate(audit.entries, 1):
        view_counts = " ".join("none" if count is None else str(count) for count in entry.view_counts)
        is_flagged = entry.name in audit.flagged_names if audit.flagged_names else None
        lines.append(
            [
                *(rank, entry.name, entry.row.get("prompt"), entry.count, view_counts),
                *(entry.agreement, entry.probability, entry.trust, is_flagged),
                *(entry.true_count, _LABEL_SOURCES[entry.label_source], entry.label_warning, entry.row["answer"]),
                *(entry.alternatives.get(name, {}).get("count") for name in alternatives),
            ]
        )
    return format_csv(lines)


def save_sheet(audit: Audit, output_directory: Path) -> Path:
    contents = zip(FILE_NAMES, (render_file(audit), format_table(audit)), strict=True)
    outputs.write_outputs(output_directory, "audit", contents)
    return output_directory / FILE_NAMES[0]


def _read_thumbnail(audit: Audit, entry: Entry) -> tuple[str, float] | None:
    """Its data URI and aspect ratio."""
    uri = worst.read_thumbnail_uri(audit.run, entry.row)
    image = worst.decode_thumbnail(audit.run, entry.row)
    return (uri, image.width / image.height) if uri and image else None


def _render_heatmap(entry: Entry) -> str | None:
    if "heatmap" not in entry.row:
        return None
    return overlays.to_data_uri(Image.fromarray(overlays.apply_colormap(decode_heatmap(entry.row["heatmap"]), 0, 1)))
