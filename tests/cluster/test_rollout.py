"""Whose turn it is in a rolling change, and which controllers are open meanwhile."""

from dataclasses import dataclass, replace

from hypothesis import given, settings
from hypothesis import strategies as st

from baton.cluster import Rollout
from baton.protocol import Claim, HostRecord, RolloutRecord
from tests.records import record

OLD, NEW = "1-old", "1-new"


@dataclass(frozen=True)
class Host:
    number: int
    controllers: bool = False
    decodes: bool = False
    generation: str = OLD
    state: str = "serving"
    wants: str = NEW
    problem: str = ""
    is_crashing: bool = False
    starts: int = 0

    @property
    def id(self):
        return f"{self.number}-{self.starts}"

    @property
    def can_decode(self):
        return self.decodes and self.state != "starting" and not self.is_crashing

    def restarted(self, state="serving"):
        return replace(self, generation=NEW, state=state, wants="", starts=self.starts + 1)

    def records(self):
        names = {"id": self.id, "address": f"host-{self.number}"}
        told = {name: getattr(self, name) for name in ("generation", "state", "wants", "problem")}
        yield RolloutRecord(**names, **told, is_head=not self.number, has_controllers=self.controllers)
        yield HostRecord(**names, prefill=1, decode=int(self.decodes), devices=1, max_nodes=2)
        if self.controllers:
            yield Claim(id=f"controller-{self.number}", host=self.id)
        if self.decodes:
            yield Claim(id=f"decode-{self.number}", host=self.id)
            yield record("decode", self.number, state="ready" if self.can_decode else "starting")


def head(*, decodes=False):
    return Host(0, True, decodes, NEW, wants="")


def view(hosts, *more):
    return Rollout([*(each for host in hosts for each in host.records()), *more])


def roll(hosts):
    """Yield each state of a whole roll, with the lock."""
    turn = ()
    while chosen := (now := view(hosts, *turn)).next_host():
        assert now.obstacle() == ""
        yield hosts, turn
        (host,), turn = [each for each in hosts if each.id == chosen.id], (now.turn_for(chosen),)
        others = [each for each in hosts if each != host]
        for phase in [host], [replace(host, state="leaving")], [], [host.restarted("starting")]:
            assert view(others + phase, *turn).obstacle(), "a second host could have begun"
            yield others + phase, turn
        hosts = [*others, host.restarted()]
    assert {host.generation for host in hosts} == {NEW}
    yield hosts, turn


def order(hosts):
    leaving = (host for state, _ in roll(hosts) for host in state if host.state == "leaving")
    return [host.number for host in leaving]


def can_serve(controller, hosts):
    return any(host.generation == controller.generation and host.can_decode for host in hosts)


def open_controllers(hosts, turn):
    listening = (host for host in hosts if host.controllers and host.state != "starting")
    return [host for host in listening if view(hosts, *turn).is_open(f"controller-{host.number}")]


@st.composite
def clusters(draw):
    shapes = draw(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=7))
    return [head(decodes=draw(st.booleans())), *(Host(number, *shape) for number, shape in enumerate(shapes, 1))]


@settings(max_examples=150, deadline=None)
@given(clusters(), st.randoms())
def test_every_host_changes_once_and_no_controller_is_left_without_a_decode_node(hosts, random):
    old = hosts[1:]
    needs_no_pause = hosts[0].decodes or (
        sum(each.decodes for each in old) > 1 and any(each.controllers for each in old)
    )
    assert sorted(order(hosts)) == [host.number for host in old]
    for state, turn in roll(hosts):
        assert view(random.sample(state, len(state)), *turn).next_host() == view(state, *turn).next_host()
        for host in state:
            if host.controllers and host.generation == OLD and any(each.decodes for each in old):
                assert can_serve(host, state)
        assert (opened := open_controllers(state, turn))
        assert not needs_no_pause or all(can_serve(host, state) for host in opened)


@settings(max_examples=100, deadline=None)
@given(clusters(), st.data())
def test_a_host_that_does_not_come_back_stops_the_roll_even_if_the_head_starts_again(hosts, data):
    state, turn = data.draw(st.sampled_from([each for each in roll(hosts) if len(each[0]) < len(hosts)]))
    for now in state, [host if host.number else host.restarted() for host in state]:
        assert "has left to change, and is not back" in view(now, *turn).obstacle()
        assert view(now, *turn).decode_hosts_to_come("controller-0") == []


def test_a_pod_that_comes_back_at_another_address_ends_its_turn_but_one_of_another_kind_does_not():
    hosts = [head(), Host(1, decodes=True), Host(2, controllers=True, decodes=True)]
    turn = view(hosts).turn_for(view(hosts).next_host())
    rest = [hosts[0], hosts[2]]
    assert view([*rest, Host(9, controllers=True).restarted()], turn).obstacle()
    assert view([*rest, Host(9, decodes=True).restarted()], turn).obstacle() == ""


def test_the_roles_keep_pace_with_each_other_and_the_second_controller_goes_late():
    decoders, prefillers = (Host(number, decodes=True) for number in (1, 2, 3, 4)), map(Host, (5, 6))
    assert order([head(), *decoders, *prefillers, Host(7, controllers=True)]) == [1, 2, 5, 3, 6, 7, 4]


def test_with_one_decode_host_the_others_go_first_and_requests_wait_for_it_at_the_head():
    hosts = [head(), Host(1, decodes=True), Host(2, controllers=True), Host(3)]
    assert order(hosts) == [3, 2, 1]
    for state, turn in roll(hosts):
        if any(host.state == "leaving" and host.number != 3 for host in state):
            assert open_controllers(state, turn)[0].number == 0
            assert view(state, *turn).decode_hosts_to_come("controller-0")


def test_no_host_goes_until_all_have_prepared_for_this_very_head():
    def obstacle(**fields):
        return view([head(), Host(1, decodes=True), Host(2, decodes=True, **fields)]).obstacle()

    assert [obstacle(), obstacle(wants="1-")] == ["", ""]
    assert {obstacle(wants=wants) for wants in ("", "1-earlier", "2-")} == {"host-2 is preparing"}
    assert obstacle(wants="", problem="It does not fit.") == "host-2 cannot change: It does not fit."
    assert view([Host(1, decodes=True)]).obstacle() == "The head is away"


def test_a_changed_host_whose_node_crashes_stops_the_roll_and_an_old_one_does_not():
    crashing, sound = Host(1, decodes=True, is_crashing=True), Host(2, controllers=True, decodes=True)
    assert view([head(), crashing.restarted(), sound]).obstacle() == "host-1 has no decode node that is ready"
    now = view([head(), crashing, sound])
    assert (now.obstacle(), now.next_host().address) == ("", "host-1")


def test_hosts_whose_own_flags_change_take_turns_within_one_generation():
    hosts = [head(), *(Host(number, decodes=True, generation=NEW) for number in (1, 2)), Host(3).restarted()]
    assert order(hosts) == [1, 2]


def test_a_roll_lasts_through_the_last_turn_and_while_the_head_is_away():
    *during, (hosts, turn) = roll([head(), Host(1, decodes=True)])
    assert all(view(state, *lock).is_rolling for state, lock in during)
    assert not view(hosts, *turn).is_rolling
    assert view([head()], *turn).summary().startswith("Rolling a change. host-1 has left to change, and is not back.")
    assert view([Host(1), Host(2).restarted()]).summary() == "Rolling a change. The head is away."
    assert not view([Host(1), Host(2)]).is_rolling


def test_scaling_may_not_take_the_last_decode_node_of_a_generation_with_a_controller():
    def strands(hosts, *decoding):
        kept = (each for host in hosts if host.number in decoding for each in host.records())
        return view(hosts).would_strand_a_controller(each for each in kept if isinstance(each, HostRecord))

    hosts = [head(decodes=True), Host(1, decodes=True), Host(2, decodes=True), Host(3, controllers=True)]
    assert [strands(hosts, *decoding) for decoding in ([0, 1], [0], [1, 2])] == [False, True, True]
    assert not strands(hosts[:3], 0)


def test_a_cluster_at_rest_has_nothing_to_say_and_a_controller_of_no_known_host_is_open():
    now = view([head()])
    assert (now.summary(), now.is_open("controller-0"), now.is_open("controller-5")) == ("", True, True)
