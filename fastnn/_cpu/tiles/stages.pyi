from collections.abc import Callable
from typing import Any

from fastnn._core.plans import Plan, StagedPlan

class StagedKernel:
    def __init__(self, plan: StagedPlan, job_for: Callable[[Plan], Any]) -> None: ...
    def run(self, *arrays: Any) -> None: ...
