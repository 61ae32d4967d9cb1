"""The operators that only TensorFlow's own files have. Importing this package registers them, and the dialect's."""

from rillet.formats.common.tf_dialect import operators  # noqa: F401
from rillet.formats.tensorflow.operators import control, variables  # noqa: F401
