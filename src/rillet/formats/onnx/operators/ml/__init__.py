"""`ai.onnx.ml`, the domain of classical machine learning. Where its text is vague, onnxruntime decides."""

from rillet.formats.onnx.operators.ml import encoders, features, linear, svm, trees  # noqa: F401
