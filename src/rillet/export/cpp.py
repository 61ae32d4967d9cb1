"""The C++ class in a library's header."""

from __future__ import annotations

import re

from rillet.support.memory import ALIGNMENT


def instance_class(name: str, declarations: str) -> str:
    """It has a method for each C function in `declarations` that takes the memory. It includes no header."""
    own = f"{name}_instance"
    functions = re.findall(rf"^(\w+) {name}_(\w+)\(void \*memory([^)]*)\);", declarations, re.MULTILINE)
    methods = "\n".join(_method(name, *function) for function in functions)
    return f"""\
#if defined(__cplusplus) && (__cplusplus >= 201103L || defined(_MSC_VER))
/* One instance, which owns its memory and starts initialized. Only the constructor allocates. */
class {own} {{
public:
    {own}() : block_(new unsigned char[{name}_memory_size() + {ALIGNMENT - 1}]) {{ init(); }}
    {own}({own} &&other) noexcept : block_(other.block_) {{ other.block_ = nullptr; }}
    {own} &operator=({own} &&other) noexcept {{
        unsigned char *block = block_;
        block_ = other.block_;
        other.block_ = block;
        return *this;
    }}
    ~{own}() {{ delete[] block_; }}

    void *memory() noexcept {{ return block_ + (0 - reinterpret_cast<uintptr_t>(block_)) % {ALIGNMENT}; }}
{methods}

private:
    unsigned char *block_;
}};
#endif"""


def _method(name: str, result: str, function: str, rest: str) -> str:
    parameters = [parameter.strip() for parameter in rest.split(",")[1:]]
    arguments = ["memory()", *(re.findall(r"\w+", parameter.partition("[")[0])[-1] for parameter in parameters)]
    call = f"return {name}_{function}({', '.join(arguments)});"
    return f"    {result} {function}({', '.join(parameters)}) noexcept {{\n        {call}\n    }}"
