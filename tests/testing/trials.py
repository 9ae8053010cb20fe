from hypothesis import Phase, given, seed, settings

from rho_fsm.testing import Reach, ordeals


def each_of(count, trial, seed_number=0, **options):
    """What `trial` returns for each of some generated ordeals."""
    found = []

    @seed(seed_number)
    @settings(max_examples=count, deadline=None, database=None, phases=[Phase.generate])
    @given(ordeals(**{"reach": Reach()} | options))
    def test(ordeal):
        found.append(trial(ordeal))

    test()
    return found
