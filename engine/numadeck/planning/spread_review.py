"""What to show of a model that is spread over machines: each share's figures, joined."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from numadeck.architectures.program import Program
from numadeck.planning.estimate import SpeedEstimate, estimate_speed
from numadeck.planning.executors.executor import Assignment
from numadeck.planning.fit import Credit, Fit, join_fits
from numadeck.planning.holdings import Holding, list_holdings
from numadeck.planning.machines import Machine, settings_on
from numadeck.planning.plan import LoadPlan, Share
from numadeck.planning.spreading import share_fit
from numadeck.settings import Settings

UNTRUSTED_NETWORK = (
    "Activations cross the network to the hosts without authentication or encryption. "
    "Use only a network that you trust."
)


def check_spread_fit(
    plan: LoadPlan,
    program: Program,
    machines: Sequence[Machine],
    credit: Credit | None,
    draft: LoadPlan | None,
) -> Fit:
    fits = []
    for share, machine in zip(plan.shares, machines, strict=True):
        host, fit = share.host, share_fit(share, program, machine, credit or Credit(), draft)
        pools = (replace(e, label=f"{host} {e.label}".strip(), host=host) for e in fit.pools)
        problems = (f"{host or 'This machine'}: {problem}" for problem in fit.problems)
        fits.append(replace(fit, pools=tuple(pools), problems=tuple(problems)))
    return join_fits(fits)


def spread_holdings(
    plan: LoadPlan, program: Program, settings: Settings, machines: Sequence[Machine]
) -> tuple[Holding, ...]:
    found = list[Holding]()
    for share, machine, section in _each(plan, program, machines):
        work = Assignment(section, settings_on(share.host, settings), machine.device)
        for each in list_holdings(work, share.plan):
            place = f"{share.host} {each.place}".strip() or "this machine"
            found.append(replace(each, place=place))
    return tuple(found)


def estimate_spread(
    plan: LoadPlan, program: Program, machines: Sequence[Machine], depth: int = 0
) -> SpeedEstimate | None:
    """For one user the machines take turns. The links are not in it."""
    decode_s = prefill_s = 0.0
    for share, machine, section in _each(plan, program, machines):
        own = estimate_speed(share.plan, section, machine.speeds, share.read_limit, depth)
        if own is None:
            return None
        decode_s, prefill_s = decode_s + 1 / own.decode_tps, prefill_s + 1 / own.prefill_tps
    return SpeedEstimate(1 / decode_s, 1 / prefill_s)


def describe_shares(plan: LoadPlan) -> str:
    """Such as "20 on rack2, 12 here"."""
    *hosted, own = plan.shares
    counts = [f"{each.stop - each.start} on {each.host}" for each in hosted]
    return ", ".join((*counts, f"{own.stop - own.start} here"))


def _each(
    plan: LoadPlan, program: Program, machines: Sequence[Machine]
) -> Iterator[tuple[Share, Machine, Program]]:
    for share, machine in zip(plan.shares, machines, strict=True):
        yield share, machine, program.section(share.start, share.stop)
