"""The CMake package of a library."""


def package(name: str) -> str:
    """The file `<name>Config.cmake`. It finds the others beside itself, so the folder may be moved."""
    return f"""\
# find_package({name} REQUIRED PATHS <this folder>)
# target_link_libraries(<your target> PRIVATE {name}::{name})
if(NOT TARGET {name}::{name})
  add_library({name}::{name} OBJECT IMPORTED)
  set_target_properties({name}::{name} PROPERTIES
    IMPORTED_OBJECTS "${{CMAKE_CURRENT_LIST_DIR}}/{name}.o"
    INTERFACE_INCLUDE_DIRECTORIES "${{CMAKE_CURRENT_LIST_DIR}}")
endif()
"""
