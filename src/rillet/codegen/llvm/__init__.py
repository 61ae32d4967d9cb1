"""Writing LLVM IR, and compiling it to an object file."""
