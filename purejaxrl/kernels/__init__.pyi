from .forward import call_with_forward_kernel as call_with_forward_kernel
from .parameters import ParameterLayout as ParameterLayout
from .rollout import check_rollout_size as check_rollout_size
from .rollout import scan_rollout as scan_rollout
from .selection import select_implementation as select_implementation
from .training import scan_minibatches as scan_minibatches
from .translation import UnsupportedError as UnsupportedError
