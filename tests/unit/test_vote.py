"""The vote and the meetings, among three ranks."""

import pytest

from resumer.errors import ResumerError
from resumer.training.coordination.barrier import Barrier, Meeting
from resumer.training.coordination.vote import SaveRequest, Vote
from tests.support.threads import on_ranks

NONE, SAVE, STOP, NOW = SaveRequest.NONE, SaveRequest.SAVE, SaveRequest.STOP, SaveRequest.NOW


def boundaries(asks, accumulating=(), lengths=(4, 4, 4)):
    """`asks` has a request by rank and boundary. Returns what each rank did at each boundary."""

    def work(group):
        vote, done = Vote(group), []
        for at in range(lengths[group.rank] + 1):
            request = asks.get((group.rank, at), NONE)
            vote.collect()
            ready, ended = bool(request or vote.pending), at == lengths[group.rank]
            done.append(
                vote.cast(
                    request, ready=ready, mid_accumulation=(group.rank, at) in accumulating, ended=ended
                )
            )
        vote.collect()
        return done[:-1], vote.uneven

    return on_ranks(work)


def test_a_request_of_all_ranks_is_met_at_once():
    assert boundaries({(rank, 1): STOP for rank in range(3)}) == [([NONE, STOP, NONE, NONE], False)] * 3


def test_requests_of_single_ranks_are_met_together_one_boundary_later():
    assert boundaries({(2, 1): STOP, (0, 1): SAVE}) == [([NONE, NONE, SAVE | STOP, NONE], False)] * 3


@pytest.mark.parametrize(("request_", "at"), [(SAVE, 2), (SAVE | NOW, 1)])
def test_one_ranks_accumulation_puts_off_all_but_an_urgent_request(request_, at):
    for done, _ in boundaries({(0, 0): request_}, accumulating={(1, 1)}):
        assert done.index(request_) == at


def test_nothing_is_agreed_once_a_rank_has_run_out_of_data():
    results = boundaries({(0, 2): STOP}, lengths=(4, 2, 4))
    assert all(uneven and not any(done) for done, uneven in results)


def test_all_ranks_get_one_verdict_however_late_they_come():
    def work(group):
        barrier = Barrier(group, "test")
        met = barrier.meet(1, 30)
        abandoned = barrier.decide(2, Meeting.ABANDONED) if group.rank == 1 else barrier.meet(2, 30)
        late = barrier.meet(3, 0.05) if group.rank == 0 else None
        if group.rank == 0:
            with pytest.raises(ResumerError, match="ranks 1, 2 did not come"):
                barrier.require_all(3, "come")
        group.maximum([0])
        return met, abandoned, late or barrier.meet(3, 30)

    assert on_ranks(work) == [(Meeting.MET, Meeting.ABANDONED, Meeting.LATE)] * 3


def test_among_many_ranks_each_learns_of_every_other_in_a_few_rounds():
    def work(group):
        assert group._rounds
        return [group.maximum([group.rank == sender, -group.rank]) for sender in range(group.size)]

    assert on_ranks(work, 11) == [[[1, 0]] * 11] * 11


@pytest.mark.parametrize("silent", [None, 2], ids=["all log", "one stops logging"])
def test_once_all_ranks_log_the_value_only_those_boundaries_have_an_extra_vote(silent):
    def work(group):
        vote, extra, agreed = Vote(group), [], []
        for step in range(10):
            vote.collect()
            logged = step in (2, 5, 8) and not (step == 5 and group.rank == silent)
            if logged or not vote.all_take_part:
                wish = SaveRequest.SAVE if logged and group.rank == 0 else SaveRequest.NONE
                vote.ask_now(wish, has_reason=logged)
                extra.append(step)
            if vote.cast(SaveRequest.NONE, ready=bool(vote.pending)):
                agreed.append(step)
        vote.collect()
        return extra, agreed

    first, *_, last = on_ranks(work)
    if silent is None:
        assert first == last == ([0, 1, 2, 5, 8], [2, 5, 8])
    else:
        assert (first, last) == (([0, 1, 2, 5, 6, 7, 8, 9], [2, 6, 8]), ([0, 1, 2, 6, 7, 8, 9], [2, 6, 8]))
