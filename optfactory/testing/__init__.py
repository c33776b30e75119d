"""Tools for testing optimizers, backends and ports. Importing this loads no framework."""

from optfactory.testing.twins.architecture import MODELS, Architecture
from optfactory.testing.twins.comparison import Comparison, compare_twins
from optfactory.testing.twins.twin import Twin, make_twin

__all__ = ["MODELS", "Architecture", "Comparison", "Twin", "compare_twins", "make_twin"]
