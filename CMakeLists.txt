cmake_minimum_required(VERSION 3.18)
project(tokcli LANGUAGES NONE)
set(PACKAGE_DIR tokcli/engine/kernels)

# A second environment of the same Python can take the module that the first has built.
if(BUILT_KERNELS)
  install(PROGRAMS "${BUILT_KERNELS}" DESTINATION ${PACKAGE_DIR})
  return()
endif()

# Only a missing compiler gives the pure Python backend. Any later error fails the install.
if(NOT CMAKE_CXX_COMPILER)
  include(CheckLanguage)
  check_language(CXX)
  set(FOUND_COMPILER "${CMAKE_CXX_COMPILER}")
  # The check keeps only the first word of a CXX such as "ccache g++", so its answer is forgotten.
  unset(CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  if(NOT FOUND_COMPILER)
    message(WARNING "There is no C++ compiler, so tokcli is installed as pure Python, which is far slower.")
    return()
  endif()
endif()
enable_language(CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# No -march flag: a wheel must run on any processor of its architecture.
set(SOURCES module.cpp calls.cpp file_starts.cpp json_files.cpp training.cpp)
list(TRANSFORM SOURCES PREPEND tokcli/engine/kernels/src/python/)
nanobind_add_module(_native NOMINSIZE ${SOURCES})
target_include_directories(_native PRIVATE tokcli/engine/kernels/src)
target_link_libraries(_native PRIVATE Threads::Threads)
if(NOT MSVC)
  target_compile_options(_native PRIVATE -Wall -Wextra)
endif()
install(TARGETS _native LIBRARY DESTINATION ${PACKAGE_DIR})
