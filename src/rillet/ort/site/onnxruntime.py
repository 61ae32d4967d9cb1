"""What `import onnxruntime` finds in a process that inherits `sys.path` from one that called `rillet.ort.install`."""

from rillet.ort import install

install()
