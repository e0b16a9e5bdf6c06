"""An audit, read from its directory."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vlmcount_lab.case import Case
from vlmcount_lab.display.blocks import Block
from vlmcount_lab.display.records import Displayed
from vlmcount_lab.errors import InputError
from vlmcount_lab.stimuli.images import ImageSource
from vlmcount_lab.stimuli.stimulus import MAX_TRUE_COUNT
from vlmcount_lab.study.audit import sampling, summary
from vlmcount_lab.study.audit.entries import Entry, list_entries
from vlmcount_lab.study.audit.risk_coverage import RiskCoverage
from vlmcount_lab.study.report.row_cases import rebuild_case
from vlmcount_lab.study.report.runs import StudyRun, read_runs
from vlmcount_lab.study.running.labels import LabelStore
from vlmcount_lab.support import validation


@dataclass(frozen=True, repr=False, eq=False)
class Audit(Displayed):
    """A snapshot. Load it again to see labels that were saved since."""

    run: StudyRun

    def __repr__(self) -> str:
        return f"Audit({str(self.run.store.path)!r}, entries={len(self.entries)})"

    @property
    def title(self) -> str:
        return self.run.manifest.study.title

    @cached_property
    def entries(self) -> list[Entry]:
        """The count that needs checking most is first."""
        return list_entries(self.run)

    @cached_property
    def accuracy(self) -> sampling.AccuracyEstimate | None:
        return sampling.estimate_accuracy(self.entries)

    @cached_property
    def risk_coverage(self) -> RiskCoverage:
        return RiskCoverage.from_entries(sampling.select_scored(self.entries))

    @cached_property
    def flagged_names(self) -> frozenset[str]:
        """The less trusted half of the entries. Empty unless this audit's labels show that its order beats chance."""
        difference = self.risk_coverage.estimate_difference()
        if difference is None or difference.sign != 1:
            return frozenset()
        return frozenset(entry.name for entry in self.entries[: (len(self.entries) + 1) // 2])

    def get_entry(self, name: str) -> Entry:
        entry = next((entry for entry in self.entries if entry.name == name), None)
        if entry is None:
            raise InputError(f"The audit has no case {validation.abbreviate(name)}.")
        return entry

    def load_case(self, name: str) -> Case:
        """Reads the data set that the design names."""
        return rebuild_case(self.run, self.get_entry(name).row, read_files=True)

    def save_label(self, name: str, true_count: object, mask: object = None, *, is_sampled: bool = False) -> None:
        """`mask` is a path or an array. `is_sampled` says that the case came from `find_next_unlabelled`."""
        count = validation.parse_integer("true_count", true_count, 0, MAX_TRUE_COUNT, label="The true count")
        image = self.load_case(name).image
        assert image is not None
        masked = None if mask is None else ImageSource(image.path, mask, count).load()  # type: ignore[arg-type]
        store = LabelStore(self.run.store.path)
        store.save_label(self.get_entry(name).row, Path(image.path), count, is_sampled, masked)

    def find_next_unlabelled(self) -> Entry | None:
        """The next entry of the random sample."""
        return sampling.find_next_unlabelled(self.entries)

    def blocks(self) -> list[Block]:
        return summary.build_blocks(self.entries, self.accuracy, self.risk_coverage)


def load_audit(directory: str | Path) -> Audit:
    run, *other_runs = read_runs([directory])
    if other_runs or not run.manifest.study.is_audit:
        raise InputError(f"{directory} does not contain an audit of one model.")
    return Audit(run)
