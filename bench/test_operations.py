"""Each operation beside the peers that are installed, and beside a copy of the same bytes."""

import pytest
from cases import CASES
from contenders import CONTENDERS


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_operation(measure, case, contender):
    module, make_call = CONTENDERS[contender]
    version = pytest.importorskip(module).__version__
    call = make_call(case)
    if call is None:
        pytest.skip("no such operation in this library")
    measure(call, "operations", str(case), contender, shape=case.shape, version=version.partition("-")[0])
