"""TFLite's built-in operators as functions on wires. Importing this package registers them all."""

from rillet.formats.tflite.operators import arithmetic, control, detection, flex, layers, mediapipe, movement, recurrent  # noqa: F401
