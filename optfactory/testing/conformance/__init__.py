"""The conformance suite. Each check is a callable, so pytest needs only:

@pytest.mark.parametrize("check", rule_checks("adan"), ids=str)
def test_conformance(check):
    check()
"""

from optfactory.testing.conformance.backends import backend_checks
from optfactory.testing.conformance.rules import rule_checks, usable_backends
from optfactory.testing.conformance.schedules import schedule_checks
from optfactory.testing.conformance.trials import Check, ConformanceError
from optfactory.testing.conformance.wrappers import wrapper_checks

__all__ = [
    "Check",
    "ConformanceError",
    "backend_checks",
    "rule_checks",
    "schedule_checks",
    "usable_backends",
    "wrapper_checks",
]
