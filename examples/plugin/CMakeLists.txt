cmake_minimum_required(VERSION 3.18)
project(amp_plugin CXX)

set(AMP_RATE 48000 CACHE STRING "The sample rate that the model was trained at")
find_package(amp REQUIRED)
find_path(LV2_INCLUDE_DIR lv2/core/lv2.h REQUIRED)

add_library(plugin MODULE plugin.cpp)
target_compile_features(plugin PRIVATE cxx_std_11)
target_compile_definitions(plugin PRIVATE AMP_RATE=${AMP_RATE})
target_include_directories(plugin PRIVATE ${LV2_INCLUDE_DIR})
target_link_libraries(plugin PRIVATE amp::amp)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  # A host may load several plug-ins that each have an amp_process, and each must call its own.
  target_link_options(plugin PRIVATE LINKER:-Bsymbolic)
endif()

# An LV2 bundle is a folder with the library and its description.
set(bundle ${CMAKE_BINARY_DIR}/lv2/amp.lv2)
set_target_properties(plugin PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY $<1:${bundle}>)
configure_file(manifest.ttl.in ${bundle}/manifest.ttl @ONLY)
