"""A user's labels: their data set, and the estimates from them."""

import math
import random

import numpy as np
import pytest
from PIL import Image

from tests.audit_helpers import AuditedLab, read_csv, save_photos, write_counts
from tests.study_helpers import read_answer_rows
from vlmcount_lab import InputError, load_audit, load_case, run_audit, run_study
from vlmcount_lab.study.audit import sampling
from vlmcount_lab.study.audit.entries import Entry
from vlmcount_lab.study.audit.risk_coverage import RiskCoverage


@pytest.fixture
def audit(tmp_path):
    save_photos(tmp_path / "photos", 4)
    return run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "audit", "square")


def create_entries(is_exact, seed=0):
    """Unlabelled, in the audit's random order. Each count is 1 where it is exact, and the true count is always 1."""
    rows = [{"value": f"{seed}-{index}", "layout": index, "count": 2 - exact} for index, exact in enumerate(is_exact)]
    return sorted((Entry(row, [1] * 4, None, {}) for row in rows), key=lambda entry: entry.random_key)


def label_entry(entry, source):
    return Entry(entry.row | {"true_count": 1}, entry.view_counts, source, {})


def test_labels_are_a_data_set_with_masks(audit, tmp_path):
    mask = np.zeros((96, 128), np.uint16)
    mask[30:40, 10:20], mask[30:40, 20:30] = 1, 2
    audit.save_label("001.png", 2, mask)
    audit.save_label("000.png", 5)
    audit.save_label("000.png", "1")
    audit.save_label("001.png", 2)  # the same count retains the mask

    run_study(AuditedLab(), {"images": str(tmp_path / "audit" / "labels")}, tmp_path / "study")
    rows = {row["columns"]["case"]: row for row in read_answer_rows(tmp_path / "study")}
    assert {name: row["true_count"] for name, row in rows.items()} == {"000.png": 1, "001.png": 2}
    original = audit.get_entry("001.png").row
    assert all(rows["001.png"][field] == original[field] for field in ("prompt", "image_digest"))
    for case in (load_case(tmp_path / "audit", "001.png"), load_case(tmp_path / "study", rows["001.png"]["id"])):
        assert case.true_count == 2 and np.array_equal(case.stimulus().labels, mask)

    load_audit(tmp_path / "audit").save_label("001.png", 3)
    assert load_case(tmp_path / "audit", "001.png").stimulus().labels is None


def test_mask_stays_on_a_rotated_photo(tmp_path):
    (tmp_path / "photos").mkdir()
    exif = Image.Exif()
    exif[0x0112] = 3
    Image.new("RGB", (40, 30), "white").save(tmp_path / "photos" / "a.jpg", exif=exif)
    mask = np.pad(np.ones((10, 10), np.uint16), ((0, 20), (0, 30)))
    run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "audit", "square").save_label("a.jpg", 1, mask)
    run_study(AuditedLab(), {"images": str(tmp_path / "audit" / "labels")}, tmp_path / "study")
    (row,) = read_answer_rows(tmp_path / "study")
    assert np.array_equal(load_case(tmp_path / "study", row["id"]).stimulus().labels, mask)


def test_users_label_overrides_the_data_sets_and_survives_resuming(audit, tmp_path):
    audit.save_label("000.png", 9)
    write_counts(tmp_path / "photos" / "metadata.csv", {"000.png": 1, "001.png": 2})
    resumed = run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "audit", "square")
    labels = {entry.name: (entry.true_count, entry.label_source) for entry in resumed.entries if entry.label_source}
    assert labels == {"000.png": (9, "chosen"), "001.png": (2, "data set")}


def test_labels_of_a_deleted_audit_are_not_used_for_another_object(audit, tmp_path):
    audit.save_label("000.png", 9)
    audit.run.store.remove()
    with pytest.raises(InputError, match="is for the object 'square'"):
        run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "audit", "circle")
    audit.run.store.remove()
    assert (
        run_audit(AuditedLab(), tmp_path / "photos", tmp_path / "audit", "square").get_entry("000.png").true_count == 9
    )


def test_table_may_be_edited_in_a_spreadsheet(audit, tmp_path):
    table = tmp_path / "audit" / "labels" / "metadata.csv"
    table.parent.mkdir()
    table.write_text("Case;True count;Note\r\n000.PNG;4,0;blurred\r\n001.png;-;\r\n")
    assert load_audit(tmp_path / "audit").get_entry("000.png").true_count == 4
    audit.save_label("002.png", 3)
    assert [(line["true_count"], line["note"]) for line in read_csv(table)] == [("4,0", "blurred"), ("", ""), ("3", "")]

    for lines, message in [
        ("x.png,1", "not in the audit"),
        ("000.png,many", "whole number"),
        ("000.png,1\n" * 2, "too"),
    ]:
        table.write_text(f"case,true_count\n{lines}")
        with pytest.raises(InputError, match=f"metadata.csv.*{message}"):
            load_audit(tmp_path / "audit")
    table.write_text("case,count\n000.png,1")
    with pytest.raises(InputError, match="needs a header"):
        load_audit(tmp_path / "audit")


@pytest.mark.parametrize("count", [-1, 2.5, "", "many", 10**9])
def test_invalid_count_is_rejected(audit, count):
    with pytest.raises(InputError, match="The true count"):
        audit.save_label("000.png", count)


def test_interval_matches_enumeration():
    entries = create_entries([index % 3 > 0 for index in range(60)])
    entries[:12] = [label_entry(entry, "sampled") for entry in entries[:12]]
    exact_count = sum(entry.count == 1 for entry in entries[:12])

    def compute_probability(total_exact, draws):
        return sum(math.comb(total_exact, k) * math.comb(60 - total_exact, 12 - k) for k in draws) / math.comb(60, 12)

    tails = range(exact_count + 1), range(exact_count, 13)
    accepted = [total for total in range(61) if all(compute_probability(total, tail) > 0.025 for tail in tails)]
    estimate = sampling.estimate_accuracy(entries)
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx(
        (exact_count / 12, accepted[0] / 60, accepted[-1] / 60)
    )


def test_chosen_labels_give_no_estimate_until_all_are_labelled():
    entries = create_entries([False] * 30 + [True] * 10)
    assert sampling.estimate_accuracy([label_entry(e, "chosen") if e.count == 2 else e for e in entries]) is None
    estimate = sampling.estimate_accuracy([label_entry(entry, "chosen") for entry in entries])
    assert (estimate.low, estimate.value, estimate.high) == (0.25, 0.25, 0.25)


def test_interval_covers_although_the_user_also_labels_miscounts():
    covered = []
    for seed in range(200):
        generator = random.Random(seed)
        is_exact = [generator.random() < 0.6 for _ in range(100)]
        entries = create_entries(is_exact, seed)
        entries = [label_entry(e, "chosen") if e.count == 2 and generator.random() < 0.5 else e for e in entries]
        for _ in range(15):
            index = entries.index(sampling.find_next_unlabelled(entries))
            entries[index] = label_entry(entries[index], "sampled")
        estimate = sampling.estimate_accuracy(entries)
        covered.append(estimate.low <= np.mean(is_exact) <= estimate.high)
    assert np.mean(covered) >= 0.95


def test_random_order_is_seldom_flagged():
    signs = []
    for seed in range(400):
        errors = np.random.RandomState(seed).choice([0, 0, 1, 2, 4], 20).tolist()
        rows = [{"layout": index, "true_count": 4, "count": 4 + error} for index, error in enumerate(errors)]
        signs.append(RiskCoverage(rows).estimate_difference().sign)
    assert signs.count(1) / len(signs) <= 0.05
