cmake_minimum_required(VERSION 3.18)
project(tokcli LANGUAGES CXX)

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
install(TARGETS _native LIBRARY DESTINATION tokcli/engine/kernels)
