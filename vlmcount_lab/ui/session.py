"""The server-side state of one page: its results and its jobs. It survives a reload."""

import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from vlmcount_lab.case import Case
from vlmcount_lab.serving.backend import Backend
from vlmcount_lab.serving.job_queue import Job
from vlmcount_lab.support.priority_lock import Priority
from vlmcount_lab.ui.object_size import measure_bytes

MAX_SESSIONS = 300
MAX_SESSION_BYTES = 50_000_000  # on a public lab, a session's earlier results are evicted above this
MAX_TOTAL_BYTES = 500_000_000  # on a public lab, for all sessions' results
_CLOSED_TIMEOUT = 90  # seconds without a request, after which a page counts as closed
_IDLE_TIMEOUT = 3600  # an open page polls every few seconds


@dataclass(frozen=True, eq=False)
class Computed[T]:
    """A panel's content, with the case and the model that it was computed from."""

    value: T
    case: Case | None  # None: it depends only on the model
    model: dict[str, Any]  # empty: it comes from several models
    uses_maps: bool = True  # whether it depends on the case's map options
    is_recorded: bool = False  # it ships with the lab, and all sessions share its value

    @cached_property
    def size_bytes(self) -> int:
        return 0 if self.is_recorded else measure_bytes([self.value, self.case])


@dataclass
class SubmittedJob:
    job: Job
    number: int
    case: Case | None
    model: str | None
    tab: str  # where it was submitted
    is_for_any_model: bool = False  # it loads its models itself


@dataclass
class Session:
    id: str
    image_owner: str  # in the storage. A duplicated tab shares the images of its original
    epoch: str = field(default_factory=lambda: secrets.token_hex(8))
    request_lock: threading.Lock = field(default_factory=threading.Lock)  # one request at a time
    # Jobs take only this lock. They occupy the model, so they must never wait for a slow request.
    results_lock: threading.Lock = field(default_factory=threading.Lock)
    update_event: threading.Event = field(default_factory=threading.Event)
    last_seen: float = field(default_factory=time.monotonic)
    version: int = 0  # incremented whenever a job changes what the page shows
    panels: dict[str, Computed[Any]] = field(default_factory=dict)  # by the kind of job that fills each
    earlier_outcomes: dict[str, tuple[Computed[Any], ...]] = field(default_factory=dict)  # by experiment
    jobs: dict[str, SubmittedJob] = field(default_factory=dict)  # the latest of each kind
    history: dict[int, Computed[Any]] = field(default_factory=dict)
    pins: list[int] = field(default_factory=list)
    images: dict[str, Any] = field(default_factory=dict)  # by digest; see ui/images.py
    studies: dict[str, Path] = field(default_factory=dict)
    last_run_study: str = ""  # its name
    snapshots: dict[str, Any] = field(default_factory=dict)  # for Undo and Redo; see ui/lab/undo.py
    memo_cache: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)
    is_editing: bool = False  # the last action set a control, and the debounce delay has not elapsed
    memory_bytes: int = 0  # as of the last call to `measure_memory`
    _last_number: int = 0

    def copy_session(self, session_id: str) -> "Session":
        """Return an independent session with the same results. Running jobs stay with this one."""
        with self.request_lock, self.results_lock:
            return Session(
                session_id,
                self.image_owner,
                self.epoch,
                panels=dict(self.panels),
                earlier_outcomes=dict(self.earlier_outcomes),
                history=dict(self.history),
                pins=list(self.pins),
                images=self.images,
                studies=dict(self.studies),
                snapshots=dict(self.snapshots),
            )

    def measure_memory(self) -> int:
        retained = self.panels, self.earlier_outcomes, self.history, self.images, self.snapshots, self.memo_cache
        self.memory_bytes = measure_bytes(retained)
        return self.memory_bytes

    def evict_earlier_results(self, max_bytes: int) -> None:
        """Evict earlier outcomes, then the oldest unpinned runs, until `max_bytes` is met. Displayed results stay."""
        if self.measure_memory() > max_bytes:
            self.earlier_outcomes = {}
        for number in [number for number in self.history if number not in self.pins][:-1]:
            if self.measure_memory() <= max_bytes:
                return
            with self.results_lock:
                self.history = {other: entry for other, entry in self.history.items() if other != number}
        self.measure_memory()

    def discard_results(self) -> None:
        """Free the memory, but retain the jobs and studies. The page reports the loss, and resends its image."""
        with self.results_lock:
            self.panels, self.earlier_outcomes, self.history, self.pins = {}, {}, {}, []
            self.images, self.snapshots, self.memo_cache = {}, {}, {}
            self.epoch = secrets.token_hex(8)
        self.memory_bytes = 0
        self.notify_update()

    def allocate_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def list_unfinished_jobs(self) -> list[Job]:
        jobs = [submitted.job for submitted in list(self.jobs.values())]
        return [job for job in jobs if not job.finished and job.priority != Priority.PREFETCH]

    def notify_update(self) -> None:
        """Wake the page's pending long poll."""
        self.version += 1
        self.update_event.set()

    def memoize[T](self, name: str, key: Any, compute: Callable[[], T]) -> T:
        """Return `compute()`, cached under `name` until `key` changes."""
        if name not in self.memo_cache or self.memo_cache[name][0] != key:
            self.memo_cache[name] = key, compute()
        return self.memo_cache[name][1]


class SessionStore:
    """The sessions active within the last hour. An evicted page retains its case, and reports its lost results."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._sessions: OrderedDict[str, Session] = OrderedDict()  # least recently seen first
        self._lock = threading.RLock()

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._sessions

    def get_or_create(self, session_id: str, copy_of: str | None = None) -> Session:
        """A new session starts empty, or as a copy of the session `copy_of`."""
        original = self._sessions.get(copy_of or "")
        new_session = original.copy_session(session_id) if original else Session(session_id, session_id)
        with self._lock:
            session = self._sessions.setdefault(session_id, new_session)
            session.last_seen = time.monotonic()
            self._sessions.move_to_end(session_id)
            if len(self._sessions) > MAX_SESSIONS:
                # Prefer a session with nothing to lose over one that is only idle.
                others = list(self._sessions.values())[:-1]
                self.remove_session(min(others, key=lambda other: bool(other.history or other.jobs or other.images)).id)
            return session

    def remove_session(self, session_id: str) -> None:
        with self._lock:
            session = self._sessions.pop(session_id, None)
            owners = {session_id, session.image_owner} if session else {session_id}
            owners -= {owner for other in self._sessions.values() for owner in (other.id, other.image_owner)}
        self._backend.jobs.stop_jobs(session_id)
        for owner in owners:
            self._backend.storage.delete_owner_files(owner)

    def enforce_memory_limits(self, changed: Iterable[Session] | None = None) -> None:
        """On a public lab, measure the sessions in `changed` (by default all), and evict results above the limits.

        Closed pages are evicted first, and then the sessions that retain the most.
        """
        if not self._backend.policy.public:
            return
        with self._lock:
            sessions = list(self._sessions.values())
        for session in sessions if changed is None else changed:
            with session.request_lock:
                session.evict_earlier_results(MAX_SESSION_BYTES)

        now = time.monotonic()
        for session in sorted(sessions, key=lambda each: (now - each.last_seen < _CLOSED_TIMEOUT, -each.memory_bytes)):
            if sum(each.memory_bytes for each in sessions) <= MAX_TOTAL_BYTES:
                return
            if session.memory_bytes and session.request_lock.acquire(blocking=False):
                session.discard_results()
                session.request_lock.release()

    def remove_idle_sessions(self) -> None:
        with self._lock:
            for session in list(self._sessions.values()):
                if time.monotonic() - session.last_seen > _IDLE_TIMEOUT:
                    self.remove_session(session.id)
