"""Audits half of a COCO data set, and scores the trust order and `zoom`. Resumable.

Alternate photos, by id, are the development and test halves. Each is asked about every class that it has, and about
one that it lacks. Without --photos, it prints the figures of an existing audit, such as the recorded one.
"""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

from benchmarks import common
from vlmcount_lab import load_audit, run_audit
from vlmcount_lab.charts import paper
from vlmcount_lab.remedies.averages import RECORDED_PHOTOS_DIRECTORY
from vlmcount_lab.scoring import estimates
from vlmcount_lab.scoring.estimates import compute_accuracy, compute_relative_error
from vlmcount_lab.study.audit.audit import Audit
from vlmcount_lab.study.audit.risk_coverage import RiskCoverage
from vlmcount_lab.support import file_writing
from vlmcount_lab.support.formatting import format_csv

_SUBSETS = {"1 or more": range(1, 1000), "1": range(1, 2), "2 or more": range(2, 1000), "0": range(1)}
_METRICS = compute_accuracy, compute_relative_error


def write_questions(annotations: Path, split: str, table: Path) -> None:
    coco = json.loads(annotations.read_text())
    names = {category["id"]: category["name"] for category in coco["categories"]}
    used_classes = {names[annotation["category_id"]] for annotation in coco["annotations"]}
    lines: list[list[object]] = [["file", "object", "true_count"]]
    for image in sorted(coco["images"], key=lambda image: image["id"])[split == "test" :: 2]:
        marked = [annotation for annotation in coco["annotations"] if annotation["image_id"] == image["id"]]
        counts = Counter(names[annotation["category_id"]] for annotation in marked)
        crowds = {names[annotation["category_id"]] for annotation in marked if annotation["iscrowd"]}
        counts[random.Random(image["id"]).choice(sorted(used_classes - counts.keys()))] = 0
        lines += [[image["file_name"], name, count] for name, count in counts.items() if name not in crowds]
    file_writing.write_atomically(table.parent, {table.name: format_csv(lines)})


def format_trust(audit: Audit) -> str:
    rows = []
    for subset in ("1 or more", "2 or more"):
        risk = RiskCoverage.from_entries([entry for entry in audit.entries if entry.true_count in _SUBSETS[subset]])
        errors = [estimates.estimate_metric(half, compute_relative_error) for half in risk.halves]
        rows.append([subset, len(risk.rows), *errors, risk.estimate_difference()])
    return common.format_table(["True count", "Questions", "More trusted", "Less trusted", "Difference"], rows)


def format_remedies(audit: Audit) -> str:
    """Adding 1 to every count is a control: it needs no model, and does well wherever a subset is undercounted."""
    rows = []
    for subset, true_counts in _SUBSETS.items():
        entries = [entry for entry in audit.entries if entry.true_count in true_counts]
        baseline = [entry.row for entry in entries]
        methods = {"baseline": baseline} | {
            name: [entry.alternatives[name] for entry in entries] for name in ("zoom", "vote")
        }
        methods["baseline + 1"] = [row | {"count": (row["count"] or 0) + 1} for row in baseline]
        for name, answers in methods.items():
            pairs = list(zip(answers, baseline, strict=True))
            answer_count = sum(len(row.get("step_counts", [0])) for row in answers) / len(answers)
            means = (estimates.estimate_metric(answers, metric) for metric in _METRICS)
            changes = (estimates.estimate_difference(pairs, metric) for metric in _METRICS)
            rows.append([f"{subset} ({len(answers)})", name, *means, *changes, f"{answer_count:.1f}"])
    return common.format_table(["True count", "Method", "Accuracy", "MRCE", "Δ accuracy", "Δ MRCE", "Answers"], rows)


def record_audit(audit: Audit) -> None:
    """Copy the answers into the package, without the photos and their paths."""
    manifest = json.loads(audit.run.store.manifest_file.read_text())
    for block in manifest["study"]["block"]:
        block |= {"images": Path(block["images"]).name, "image_folder": "photos"}
    file_writing.write_json(file_writing.create_directory(RECORDED_PHOTOS_DIRECTORY) / "study.json", manifest)
    shutil.copy(audit.run.store.path / "answers.jsonl", RECORDED_PHOTOS_DIRECTORY)


def main() -> None:
    parser = common.create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=Path, help="COCO annotations, beside their photos")
    parser.add_argument("--split", choices=["development", "test"], default="test")
    parser.add_argument("--record", action="store_true", help="replace the recorded audit")
    parser.add_argument("--figure", type=Path, help="write the risk-coverage curve to this PNG file")
    options = parser.parse_args()

    if options.photos:
        table = options.directory / f"{options.split}.csv"
        write_questions(options.photos, options.split, table)
        fields = {"image_folder": options.photos.parent, "heatmaps": False}
        run_audit(common.load(options), table, options.directory, remedies=["zoom"], **fields)
    audit = load_audit(options.directory)
    print(format_trust(audit), format_remedies(audit), sep="\n\n")
    if options.record:
        record_audit(audit)
    if options.figure:
        options.figure.write_bytes(paper.draw_chart(audit.risk_coverage.create_chart()).to_bytes("png", dpi=130))


if __name__ == "__main__":
    main()
