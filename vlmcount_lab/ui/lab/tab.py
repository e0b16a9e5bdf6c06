"""The Lab tab: its regions, its follow-ups, and its actions by the names that the markup uses."""

from markupsafe import Markup

from vlmcount_lab.ui import images
from vlmcount_lab.ui.controls import image_controls, map_controls, plan_controls
from vlmcount_lab.ui.lab import (
    blank_maps,
    case_loading,
    counterfactuals,
    examples,
    file_loading,
    history,
    live,
    outcomes,
    probe_jobs,
    segmentation,
    steps,
    undo,
)
from vlmcount_lab.ui.lab.panels import attention, experiment_views, export, fix, results, why
from vlmcount_lab.ui.lab.run import get_displayed_run
from vlmcount_lab.ui.markup import render_template
from vlmcount_lab.ui.page import Action, Page

_PANELS = {
    "maps": ("Maps", results.render_maps_panel),
    "heads": ("Attention", attention.render_panel),
    "why": ("Why", why.render_panel),
    "fix": ("Fix", fix.render_panel),
    "words": ("Words and objects", results.render_words_panel),
    "tests": ("Tests", experiment_views.render_tests),
    "history": ("History", results.render_history_panel),
}


def _render_panel_tabs(page: Page) -> Markup:
    return render_template("panel_tabs.html", page, titles={name: title for name, (title, _) in _PANELS.items()})


def _render_panel(page: Page) -> Markup:
    title, render_content = _PANELS[page.view.panel]
    computed = get_displayed_run(page)
    is_stale = computed and page.is_stale(computed)
    return render_template("panel.html", page, title=title, content=render_content(page), is_stale=is_stale)


def _explain_token(page: Page, action: Action) -> None:
    map_controls.explain_token(page, action)
    probe_jobs.run_case(page, action)


REGIONS = {
    "scene": steps.render_scene_step,
    "question": steps.render_question_step,
    "attention": steps.render_attention_step,
    "run": steps.render_run_bar,
    "status": results.render_status,
    "verdict": results.render_verdict,
    "panel_tabs": _render_panel_tabs,
    "lead": results.render_lead,
    "panel": _render_panel,
    "sharing": lambda page: render_template("sharing.html", page),
}
ACTIONS = {
    "start": examples.start_page,
    "resume": probe_jobs.handle_idle,
    "open_link": case_loading.open_link,
    "undo": undo.undo_step,
    "redo": undo.redo_step,
    "keep_givens": undo.restore_discarded_inputs,
    "example": examples.run_example,
    "try_fitted_plan": examples.run_fitted_plan,
    "click_picture": image_controls.handle_image_click,
    "back_to_scenes": image_controls.restore_scene,
    "open_mask": file_loading.open_mask,
    "restore": images.restore_file,
    "paint": plan_controls.toggle_layer_strategy,
    "remove_edit": plan_controls.remove_edit,
    "remove_head_factors": plan_controls.remove_head_factors,
    "remove_steering": plan_controls.remove_steering,
    "run": probe_jobs.run_case,
    "rest": probe_jobs.handle_idle,
    "show_baseline": probe_jobs.toggle_baseline_maps,
    "explain_token": _explain_token,
    "open_tile": counterfactuals.open_tile,
    "open_original": counterfactuals.open_original,
    "find_cause": why.find_cause,
    "try_to_fix": fix.run_mitigations,
    "use_wording": fix.use_wording,
    "fit_readout": why.fit_count_probe,
    "trace_attention": attention.start_trace,
    "switch_head": attention.toggle_head,
    "download_explorer": attention.download_explorer,
    "experiment": experiment_views.run_experiment,
    "open_run": history.open_run,
    "pin_run": history.pin_run,
    "download_json": export.download_json,
    "download_case": export.download_case,
    "download_png": export.download_png,
    "download_pdf": export.download_pdf,
    "copy_link": export.copy_link,
    "copy_python": export.copy_python,
}
FOLLOW_UPS = (
    probe_jobs.stop_outdated_jobs,
    segmentation.remove_rejected_clicks,
    probe_jobs.clear_missing_token,
    live.probe_changed_case,
    outcomes.promote_current_outcomes,
    attention.trace_when_shown,
    probe_jobs.add_deferred_map,
    blank_maps.compute_when_idle,
    why.search_automatically,
)
