"""A plan as text, with a bar for each device. The bars read the same in a log file as on a terminal."""

from itertools import accumulate, groupby, pairwise

from jobs.planning.catalogue import cards, describe_cards
from jobs.planning.plan import GIB, Plan, size_text
from jobs.planning.replica import DeviceShare, Replica
from jobs.settings import Settings

BAR_WIDTH = 32
MARKS = "█▓▒·"
COLUMNS = ("weights", "KV", "compute", "headroom")


def draw(plan: Plan, settings: Settings) -> str:
    """Empty for a plan that does not fit, unless the user's own split can show why."""
    replicas = plan.replicas or ((plan.overfull,) if plan.overfull else ())
    if not replicas:
        return ""
    lines = [f"{plan.model} on {describe_cards(plan.devices)}: {_count(len(replicas), 'replica')}"]
    for _, alike in groupby(replicas, key=_look):
        lines += ["", *_replicas(list(alike))]
    return "\n".join([*lines, "", *_notes(plan, settings)]).rstrip()


def summary(replica: Replica) -> str:
    """One line, for a log."""
    places = ", ".join(f"{share.layers} on GPU {share.index} ({share.card})" for share in replica.devices)
    layers = f"{replica.gpu_layers} of {replica.total_layers} layers, {places}" if places else "on the CPU"
    slots, threads = _slots(replica), _count(replica.threads, "thread")
    return f"{layers}{' with BLAS' * replica.blas}; {slots}, context {replica.context}, {threads}"


def _slots(replica: Replica) -> str:
    return _count(replica.total_slots, "slot") + f" in {replica.lanes} lanes" * (replica.lanes > 1)


def _look(replica: Replica) -> object:
    return replica.slots, [(share.card, share.used_bytes, share.free_bytes) for share in replica.devices]


def _replicas(alike: list[Replica]) -> list[str]:
    replica = alike[0]
    title = (
        f"Replica {replica.index}" if len(alike) == 1 else f"Replicas {replica.index}-{alike[-1].index}, each"
    )
    layers = f"{replica.gpu_layers} of {replica.total_layers} layers on GPUs, " if replica.devices else ""
    rows = [
        (f"GPU {','.join(str(each.devices[place].index) for each in alike)}", share)
        for place, share in enumerate(replica.devices)
    ]
    if replica.host and (replica.host.layers or replica.host_expert_layers):
        rows.append(("host", replica.host))
    labels = [f"{place} {share.card}" for place, share in rows]
    width = max(map(len, labels))
    legend = "".join(f"{f'{mark} {column}':>11}" for mark, column in zip(MARKS, COLUMNS, strict=True))
    return [
        f"{title}: {layers}{_slots(replica)}, context {replica.context:,}, "
        f"{replica.kv_type} cache of {replica.total_cache_tokens:,} tokens",
        f"  {'':{width}}  layers  {'':{BAR_WIDTH}}{legend}",
        *(f"  {label:{width}}  {_row(share)}" for label, (_, share) in zip(labels, rows, strict=True)),
    ]


def _row(share: DeviceShare) -> str:
    used = [share.weights_bytes, share.kv_bytes, share.compute_bytes]
    # Before the queue, the host's memory is whatever the job asks for.
    headroom = share.free_bytes - share.used_bytes if share.free_bytes else None
    whole = max(share.free_bytes, share.used_bytes, 1)
    edges = [0, *(round(BAR_WIDTH * edge / whole) for edge in accumulate(used)), BAR_WIDTH]
    bar = "".join(mark * (end - start) for mark, (start, end) in zip(MARKS, pairwise(edges), strict=True))
    sizes = "".join(f"{'' if size is None else size_text(size):>11}" for size in [*used, headroom])
    return f"{share.layers:>6}  {bar}{sizes}".rstrip()


def _notes(plan: Plan, settings: Settings) -> list[str]:
    if not plan.fits:
        return []
    notes = [
        f"Each worker needs {plan.host_bytes / GIB:.1f} GiB of host memory and {_count(plan.cpus, 'core')}."
    ]
    if spilled := max(replica.host_expert_layers for replica in plan.replicas):
        notes.append(f"The experts of the first {spilled} layers stay on the host.")
    used = {share.index for replica in plan.replicas for share in replica.devices}
    if idle := [device for device in plan.devices if device.index not in used]:
        notes.append(f"Idle, because this plan gains nothing from more GPUs: {describe_cards(idle)}.")
    demand = plan.demand
    if settings.input is None:
        notes.append(f"Sized for rows of {demand.mean_tokens:,} tokens. Give input= to size it for yours.")
    else:
        notes.append(
            f"This is an estimate from a sample of the input: about {_count(demand.rows, 'row')}, "
            f"{demand.mean_tokens:,} tokens on average and up to {demand.longest_tokens:,}, answers included."
        )
    known = cards()
    named = dict.fromkeys(device.card for device in plan.devices if not device.name)
    if guessed := [card for card in named if "memory" in known[card].estimated]:
        notes.append(f"The catalogue's free memory for {', '.join(guessed)} is an estimate.")
    return notes


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
