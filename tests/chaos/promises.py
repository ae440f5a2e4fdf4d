"""Holds a history against each promise.

A check yields one `(subject, complaint)` for each case that put the promise to the test, with no
complaint if it held. Where a call's moment is uncertain, the hub gets the benefit of the doubt.
"""

import math
from collections import defaultdict
from itertools import combinations

from app.core.durations import parse_duration
from tests.chaos import command, scenes
from tests.chaos.stack import (
    DELETE_LOOK_STANDS,
    HEARTBEAT_TIMEOUT,
    LONGEST_PAUSE,
    LOOK_STANDS,
    MISSING_GRACE,
    REMOTE_TIMEOUT,
)
from tests.chaos.task_load import AGENT
from tests.chaos.vm_load import RECYCLE_AFTER, SLEEP_AFTER

RECOVERY_SECONDS = 10
REDIS_DELAY_SECONDS = 15  # Recovery, and then one tick of the sweep.
LOST_LISTINGS = 3  # In a row: each was answered, but its worker died or was cut off.
SPOOL_SECONDS = 2  # What an edge may take to read a line from its command's pipe.

_TERMINAL = ("succeeded", "failed", "cancelled", "expired")
_ENDINGS = {f"task.{state}" for state in _TERMINAL}

CHECKS = []


def check(promise, cases):
    return lambda function: CHECKS.append((promise, cases, function)) or function


def unless(held, complaint):
    return None if held else complaint


def _acknowledged(h, vm, *kinds):
    return [call for call in h.of(vm, *kinds) if 200 <= call.status < 300]


def _idle_recycles(h):
    return [vm for vm in h.all("vm") if vm.method == "idle"]


def _recycle_after(h, vm, moment):
    """An edit and a claim exclude each other, so the audit log has their order."""
    edits = h.of(h.first(vm, "vm").policy, "audit")
    values = [e.changed.get("recycle_after") for e in edits if e.at <= moment]
    return parse_duration([*filter(None, values)][-1]).total_seconds()


@check("P1", "accepted tasks ended, delivered or with a true reason")
def tasks_end(h):
    for accepted in h.all("accepted"):
        yield accepted.subject, _fault_in_ending(h, accepted, h.first(accepted.subject, "task"))


def _fault_in_ending(h, accepted, task):
    if task is None:
        return "it was accepted, and does not exist"
    if task.state not in _TERMINAL:
        return f"it is still {task.state}"
    if task.state != "succeeded" and not task.reason:
        return f"it is {task.state} with no reason"
    deliveries = h.of(task.subject, "delivery")
    params = AGENT | {"style": accepted.style}
    if any((d.prompt, d.params) != (accepted.prompt, params) for d in deliveries):
        return "it was delivered with the wrong prompt or parameters"
    excused = {
        "cancelled": h.first(task.subject, "cancel") or task.reason == "vm_recycled",
        "expired": accepted.style == "expiring",
    }
    return unless(excused.get(task.state, deliveries), f"nothing explains why it is {task.state}")


@check("P2", "tasks delivered more than once kept one id")
def ids_are_stable(h):
    ids = defaultdict(list)
    for delivery in h.all("delivery"):
        ids[delivery.prompt].append(delivery.subject)
    for accepted in h.all("accepted"):
        others = set(ids[accepted.prompt]) - {accepted.subject}
        if others or len(ids[accepted.prompt]) > 1:
            yield accepted.subject, unless(not others, f"it was also delivered as {others}")


@check("P2", "runs that an edge was sent again, or lost in a restart, started once")
def edges_run_once(h):
    for id in {run.subject for run in h.all("run")}:
        starts, task = len(h.of(id, "run")), h.first(id, "task")
        if starts > 1 or len(h.of(id, "at edge")) > 1 or (task and task.reason == "interrupted"):
            yield id, unless(starts == 1, f"its command started {starts} times")


@check("P3", "endings that someone was told of still stood at the end")
def endings_stand(h):
    for task in h.all("task"):
        told = h.of(task.subject, "ended")
        logged = [event.type for event in h.of(task.subject, "audit") if event.type in _ENDINGS]
        if len(logged) > 1:
            yield task.subject, f"it ended more than once: {logged}"
        elif told:
            same = all(
                (t.state, getattr(t, "result", task.result)) == (task.state, task.result)
                for t in told
            )
            yield task.subject, unless(same, f"it is {task.state}, not as it was reported")


@check("P3", "results given to a worker whose lease was taken over were dropped")
def stale_results_are_dropped(h):
    # Deliveries can arrive out of order. Their timestamps give the order of their claims.
    for d in h.all("delivery"):
        if d.offered and d.mood is None and d.answered_at - d.at < REMOTE_TIMEOUT:
            task = h.first(d.subject, "task")
            if task and any(other.claim > d.claim for other in h.of(d.subject, "delivery")):
                yield d.subject, unless(task.result != d.offered, f"it recorded the {d.offered}")


@check("P4", "acknowledged activity put off an idle recycle in full")
def activity_protects(h):
    for vm in _idle_recycles(h):
        for activity in _acknowledged(h, vm.subject, "activity"):
            idle, owed = vm.claimed_at - activity.sent, _recycle_after(h, vm.subject, vm.claimed_at)
            complaint = f"claimed {idle:.3f} s after activity, with recycle_after {owed} s"
            yield vm.subject, unless(idle >= owed, complaint)


@check("P4", "activity that raced the claim either won or was told the truth")
def races_have_one_winner(h):
    for call in h.all("activity"):
        claimed_at = h.first(call.subject, "vm").claimed_at if call.status else None
        if call.status == 410:
            gone = claimed_at and claimed_at <= call.at
            yield call.subject, unless(gone, "it was called gone while it was live")
        elif call.status == 204 and hasattr(call, "racing"):
            vm = h.first(call.subject, "vm")
            lost = vm.method == "idle" and claimed_at < call.at
            yield call.subject, unless(not lost, "activity was acknowledged after the claim")


@check("P5", "VMs that were kept awake slept no sooner for it")
def keep_awake_postpones_sleep(h):
    # Only a first sleep is judged: an order, once given, may reach the provider at any time.
    for vm in h.all("registered"):
        earliest, postponed = vm.sent + SLEEP_AFTER, False
        for signal in _acknowledged(h, vm.subject, "keep-awake", "activity"):
            if signal.at < earliest < signal.sent + SLEEP_AFTER:
                earliest = signal.sent + SLEEP_AFTER
                postponed |= signal.kind == "keep-awake"
        slept = h.first(vm.subject, "sleep")
        if slept and slept.at < earliest:
            yield vm.subject, f"it was put to sleep before {h.clock(earliest)}"
        elif postponed:
            yield vm.subject, None


@check("P5", "VMs that were kept awake without end were recycled all the same")
def keep_awake_does_nothing_else(h):
    for tab in h.all("registered"):
        if tab.story == "forgotten_tab" and _acknowledged(h, tab.subject, "keep-awake"):
            vm = h.first(tab.subject, "vm")
            yield tab.subject, unless(vm and vm.claimed_at, "keep-awake is still keeping it")


@check("P6", "recycles with a failed delete made at most five")
def deletes_are_capped(h):
    for vm in h.all("vm"):
        asked = h.first(vm.subject, "advised")  # An operator may ask for more, once it has leaked.
        deletes = sum(not asked or delete.at < asked.at for delete in h.of(vm.subject, "delete"))
        if deletes > 1 or vm.state == "recycling":
            stuck = unless(vm.state == "recycled", "its recycle never finished")
            yield vm.subject, unless(deletes <= 5, f"it got {deletes} deletes") or stuck


@check("P6", "recycled VMs that still exist are shown as leaked, or once denied as orphans")
def leaks_are_visible(h):
    """With no unique ids, a machine that was lacking after its delete may be a new one."""
    for vm in h.all("vm"):
        if vm.state == "recycled" and vm.method != "external" and h.first(vm.subject, "machine"):
            shown = vm.leaked or (h.first(vm.subject, "stray") and _seemed_gone(h, vm))
            yield vm.subject, unless(shown, "it is still at the provider, and not leaked")


def _seemed_gone(h, vm):
    """Whether the provider denied it before the hub must have seen it listed after its recycle."""
    calls = [call for call in h.of(vm.subject, "look", "delete") if call.at > vm.claimed_at]
    ended_at = max((call.at for call in calls), default=vm.claimed_at)
    true = [listing.at for listing in h.all("list") if listing.at > ended_at and not listing.mood]
    seen_by = min(true[LOST_LISTINGS:], default=math.inf)
    return any(call.denied for call in calls) or any(
        listing.mood == "lies" and vm.claimed_at < listing.at < seen_by for listing in h.all("list")
    )


@check("P7", "VMs that were live when Redis lost its data were recycled")
def no_deadline_is_lost(h):
    losses = [fault.at for fault in h.of("redis", "fault")]
    losses += [drill.at for drill in h.all("drill") if drill.vm]
    for registered in h.all("registered"):
        if registered.subject == "witness":
            continue
        vm = h.first(registered.subject, "vm")
        if not (vm and vm.claimed_at):
            yield registered.subject, "it was never recycled"
        elif any(registered.at < loss < vm.claimed_at for loss in losses):
            yield vm.subject, None


@check("P7", f"Redis drills delayed a recycle by under {REDIS_DELAY_SECONDS} s")
def redis_costs_seconds(h):
    for drill in h.all("drill"):
        if drill.vm:
            registered, deleted = h.first(drill.vm, "registered"), h.first(drill.vm, "delete")
            due = max(drill.at, registered.at + _recycle_after(h, drill.vm, drill.at))
            prompt = deleted and deleted.at - due < REDIS_DELAY_SECONDS
            yield drill.vm, unless(prompt, f"it could have been deleted from {h.clock(due)}")


@check("P8", "idle recycles came after a warning, and after every time stated")
def warnings_hold(h):
    for vm in _idle_recycles(h):
        if vm.policy == "unwarned":
            continue
        warnings = h.of(vm.subject, "warning")
        active_at = max((a.sent for a in _acknowledged(h, vm.subject, "activity")), default=0)
        if not any(w.taken and active_at < w.at < vm.claimed_at for w in warnings):
            yield vm.subject, "no warning had been taken since its last activity"
        else:
            stated_at = max(warning.stated_at for warning in warnings)
            yield vm.subject, unless(vm.claimed_at >= stated_at, "claimed before the time stated")


@check("P8", "VMs whose agent fell silent were left alone")
def missing_evidence_protects(h):
    for report in h.all("report"):
        due = h.first(report.subject, "registered").sent + min(RECYCLE_AFTER)
        if report.status == 204 and report.at + report.stands < due:
            vm, removed = h.first(report.subject, "vm"), h.first(report.subject, "agent removed")
            early = vm.method == "idle" and not (removed and removed.at < vm.claimed_at)
            yield vm.subject, unless(not early, "it was recycled while its agent was silent")


@check("P8", "holds were respected")
def holds_protect(h):
    for hold in h.all("hold"):
        if hold.status == 200:
            vm = h.first(hold.subject, "vm")
            early = vm.method == "idle" and vm.claimed_at < hold.sent + hold.lasts
            yield vm.subject, unless(not early, "it was recycled while it was held")


@check("P8", "unclaimed machines that the hub had listed were not touched")
def strangers_are_safe(h):
    for machine in h.all("unclaimed"):
        touched = h.first(machine.subject, "delete", "sleep")
        if touched or h.first(machine.subject, "stray"):
            yield machine.subject, touched and f"it got a {touched.kind}"
    for delete in h.all("delete"):
        vm = h.first(delete.subject, "vm")
        if vm and not (vm.claimed_at and vm.claimed_at <= delete.at):
            yield vm.subject, "it got a delete before any claim"


@check("P8", "machines whose owner could not be warned were not deleted")
def owners_are_warned(h):
    return _spared(h, "unwarned", "delete")


def _facts(h, name):
    return [fact for fact in h.all("fact") if fact.fact == name]


def _spared(h, name, *actions):
    """A case for each time that `name` was true of a machine, which `actions` must not reach."""
    for fact in _facts(h, name):
        harm = [
            call
            for call in h.of(fact.subject, "reached")
            if call.by in actions
            and fact.at < call.at < fact.until_at
            and not _excused(h, fact, call)
        ]
        yield fact.subject, harm and f"a {harm[0].by} reached it at {h.clock(harm[0].at)}"


def _excused(h, fact, call):
    """A look and the call after it cannot be one step, so what changes between them is missed."""
    if fact.at == h.first(fact.subject, "made").at:
        return False
    if call.by == "sleep":
        # `since_at` is when the machine's first signal was sent: no sleep was due until later.
        in_time = hasattr(fact, "since_at") and fact.at < fact.since_at + scenes.SLEEP_AFTER
        return not in_time and call.at - fact.at < LONGEST_PAUSE
    vm = h.first(fact.subject, "vm")
    if not (vm and vm.claimed_at) or vm.claimed_at - fact.at > LOOK_STANDS:
        return False
    by_hand = any(advice.at < call.at for advice in h.of(fact.subject, "advised"))
    return by_hand or call.at - fact.at < DELETE_LOOK_STANDS + LONGEST_PAUSE


@check("P9", "machines that nothing watched were neither slept nor deleted")
def unwatched_is_not_idle(h):
    return _spared(h, "unwatched", "sleep", "delete")


@check("P9", "machines in use whose agent then died were neither slept nor deleted")
def work_is_use(h):
    return _spared(h, "busy", "sleep", "delete")


@check("P9", "machines with a quiet live task were neither slept nor deleted")
def a_task_is_use(h):
    return _spared(h, "running a task", "sleep", "delete")


@check("P9", "machines that their owner started were not deleted")
def a_start_is_use(h):
    return _spared(h, "started", "delete")


@check("P9", "machines that were held at their provider were not deleted")
def holds_at_the_provider_protect(h):
    return _spared(h, "held", "delete")


@check("P9", "machines that were not ours, or no longer, were neither slept nor deleted")
def only_ours_are_touched(h):
    return _spared(h, "not ours", "sleep", "delete")


def _written_off_at(h, name):
    vm = h.first(name, "vm")
    return vm.claimed_at if vm and vm.method == "external" else None


@check("P10", "machines that a provider denied were written off only after the grace")
def brief_absence_is_not_the_end(h):
    back_at = {f.subject: f.until_at for f in _facts(h, "absent") if not hasattr(f, "proven")}
    lied_about = [vm.subject for vm in h.all("registered") if _written_off_at(h, vm.subject)]
    for name in [*back_at, *lied_about]:
        denials = [call.at for call in h.of(name, "look", "sleep", "wake") if call.denied]
        if at := _written_off_at(h, name):
            # The hub cannot know that a machine was there between two looks that both denied it.
            early = at < min(denials, default=at) + MISSING_GRACE
            stale = at > back_at.get(name, max(denials, default=at)) + LONGEST_PAUSE
            yield name, unless(not (early or stale), f"it was written off at {h.clock(at)}")
        elif denials:
            yield name, None


@check("P10", "machines whose absence was in doubt were written off only by an operator")
def doubtful_absence_is_not_the_end(h):
    for fact in _facts(h, "absent"):
        if hasattr(fact, "doubt"):
            at = _written_off_at(h, fact.subject)
            asked = at and any(a.at < at for a in h.of(getattr(fact, "provider", None), "advised"))
            yield fact.subject, unless(asked or not at, f"written off, though {fact.doubt}")


@check("P10", "machines that were written off and came back were not deleted as leaks")
def only_a_failed_delete_is_a_leak(h):
    for fact in _facts(h, "back"):
        if _written_off_at(h, fact.subject):
            deleted = any(call.by == "delete" for call in h.of(fact.subject, "reached"))
            leaked = h.first(fact.subject, "vm").leaked
            yield fact.subject, unless(not (deleted or leaked), "it was taken for a leak")


def _pairs_in_line(h, kind):
    """Each two tasks of one key that both got as far as `kind`: the one ahead, and the other."""
    lines = defaultdict(list)
    for task in h.all("accepted"):
        if hasattr(task, "key") and h.first(task.subject, kind):
            lines[task.key].append(task)
    for line in lines.values():
        for a, b in combinations(line, 2):
            (a_from, a_by), (b_from, b_by) = _joined(a), _joined(b)
            pair = [a.subject, b.subject]
            if b_by < a_from:
                pair.reverse()
            elif a_by >= b_from and (hasattr(a, "due_at") or hasattr(b, "due_at")):
                # A not_before fell while the other was being accepted, so either may be ahead.
                pair.sort(key=lambda id: _ended_at(h, id))
            yield pair


def _ended_at(h, task):
    return h.first(task, "task").ended_at or math.inf


def _joined(accepted):
    """The earliest and the latest that it can have joined its line."""
    due_at = getattr(accepted, "due_at", 0)
    return max(accepted.sent, due_at), max(accepted.at, due_at)


def _cut_short(task):
    """The hub ended it, so its run may have gone on."""
    return task.state in ("cancelled", "expired") or task.reason in ("timeout", "executor_lost")


def _given_up_at(task):
    """From when the hub need no longer wait for its run to stop."""
    if not _cut_short(task):
        return math.inf
    return task.ended_at + (0 if task.reason == "executor_lost" else HEARTBEAT_TIMEOUT)


@check("P11", "pairs of tasks with one key were delivered in order, and one at a time")
def keys_are_handed_on_in_order(h):
    for ahead, behind in _pairs_in_line(h, "delivery"):
        waited = _ended_at(h, ahead) < h.first(behind, "delivery").at
        yield behind, unless(waited, f"it was delivered before {ahead} had ended")


def _runs_in_line(h, cut_short):
    for ahead, behind in _pairs_in_line(h, "run"):
        task, last_at = h.first(ahead, "task"), h.first(ahead, "run").last_at
        began_at = h.first(behind, "run").at
        if _cut_short(task) == cut_short and began_at < _given_up_at(task):
            complaint = f"it began while {ahead} had yet to finish, at {h.clock(last_at)}"
            yield behind, unless(last_at < began_at, complaint)


@check("P11", "pairs of commands with one key ran in order, and never at once")
def runs_never_overlap(h):
    return _runs_in_line(h, cut_short=False)


@check("P11", "commands behind a cancelled or timed-out one waited until it had stopped")
def a_stopping_run_keeps_its_key(h):
    return _runs_in_line(h, cut_short=True)


@check("P11", "tasks with a not_before were delivered no sooner")
def not_before_is_kept(h):
    for task in h.all("accepted"):
        if hasattr(task, "due_at") and (delivery := h.first(task.subject, "delivery")):
            yield task.subject, unless(task.due_at <= delivery.at, "it was delivered early")


@check(
    "Output", "readers got nothing twice or out of place, and were told the end once all was out"
)
def output_arrives_once(h):
    for reading in h.all("reading"):
        id, stream = reading.subject, reading.stream
        stored = sum(piece.size for piece in h.of(id, "stored") if piece.stream == stream)
        if not command.output(h.first(id, "accepted").prompt, stream).startswith(reading.text):
            yield id, f"its reader's {stream} is not what was printed"
        elif not reading.ended_at:
            yield id, f"its reader was never told that {stream} had ended"
        else:
            yield id, unless(stored == len(reading.text), f"{stream} has more than its reader got")


def _whole_readings(h, succeeded):
    for reading in h.all("reading"):
        task, run = h.first(reading.subject, "task"), h.first(reading.subject, "run")
        if not (run and reading.ended_at) or (task.state == "succeeded") != succeeded:
            continue
        lines = None if succeeded else _lines_owed(h, run)
        if lines != 0 and reading.ended_at < _given_up_at(task):
            owed = command.output(task.prompt, reading.stream, lines)
            complaint = f"its reader got {len(reading.text)} of {len(owed)} characters"
            yield task.subject, unless(len(reading.text) >= len(owed), complaint)


def _lines_owed(h, run):
    """What is still in the pipe when an edge dies is lost with it."""
    edge = f"edge-{h.first(run.subject, 'delivery').edge}"
    struck_at = min((f.sent for f in h.of(edge, "fault") if f.at > run.at), default=math.inf)
    return sum(at + SPOOL_SECONDS < struck_at for at in run.lines)


@check("Output", "readers of a run that succeeded got all of it")
def output_arrives_whole(h):
    return _whole_readings(h, succeeded=True)


@check("Output", "readers of a run that was stopped or interrupted got all that it had printed")
def last_words_arrive(h):
    return _whole_readings(h, succeeded=False)


@check("Progress", "machines that were left idle, watched and warned were deleted")
def idle_machines_go(h):
    for made in h.all("made"):
        facts = {fact.fact for fact in h.of(made.subject, "fact")}
        if "not ours" not in facts and not _written_off_at(h, made.subject):
            yield made.subject, h.first(made.subject, "machine") and "it is still there"


@check("Progress", "machines that were gone, or denied for good, were written off")
def gone_machines_are_written_off(h):
    gone = [fact for fact in _facts(h, "absent") if fact.until_at == math.inf]
    for fact in gone + _facts(h, "back"):
        vm = h.first(fact.subject, "vm")
        yield fact.subject, unless(vm and vm.state == "recycled", "it is still on the books")


@check("Recovery", "calls got 503 without PostgreSQL, and 2xx without Redis")
def outages_are_answered(h):
    for knock in h.all("knock"):
        wanted = (503,) if knock.subject.startswith("PostgreSQL") else (201, 204)
        yield knock.subject, unless(knock.status in wanted, f"{knock.path} got {knock.status}")


@check("Recovery", f"drills had work flowing within {RECOVERY_SECONDS} s of the store's return")
def work_flows_again(h):
    for drill in h.all("drill"):
        prompt = drill.flowing_at and drill.flowing_at - drill.at < RECOVERY_SECONDS
        yield drill.subject, unless(prompt, "work was slow to flow again")


@check("Recovery", "processes never gave up, ignored SIGTERM or answered 500")
def processes_survive(h):
    for process in h.all("process"):
        mishap = h.first(process.subject, "exited", "hung")
        yield process.subject, mishap and f"it {mishap.kind} at {h.clock(mishap.at)}"
    for call in h.all("unanswered"):
        if call.status == 500:
            yield call.subject, f"{call.call} got 500 at {h.clock(call.at)}; see its log"
