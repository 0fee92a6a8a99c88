"""Independence proposals from the modes that the search found, for use beside a local kernel."""

import numpy as np

from custom_steps.adaptation.base import Adaptation, UnsuitedError
from custom_steps.adaptation.context import WarmupContext
from custom_steps.adaptation.importance_fit import Fitted, ImportanceFit
from custom_steps.adaptation.window import Steps
from custom_steps.kernels.fitted import FittedIndependence
from custom_steps.spaces.space import Space


class SearchedJumps(FittedIndependence):
    """Active only if the search finds several modes. Its proposal is fitted once, in `init`."""

    def __init__(self, space: Space) -> None:
        super().__init__(space)
        self.adaptation = _ModeFit(space)

    def log_weights(self, steps: Steps) -> np.ndarray | None:
        # The local kernel covers the tails, so heavy importance weights indicate no bias.
        return None


class _ModeFit(Adaptation):
    is_optional = True

    def __init__(self, space: Space) -> None:
        self._space = space

    def init(self, context: WarmupContext) -> Fitted:
        if not context.search_modes(self._space).has_several_modes:
            raise UnsuitedError("the search found one mode")
        return ImportanceFit(self._space).init(context)
