"""TensorFlow's values, tensor operators, loops and branches, with no knowledge of a file format.

TFLite defines most of its operators as TensorFlow's, so both readers build on this package.
"""
