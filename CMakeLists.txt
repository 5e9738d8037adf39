cmake_minimum_required(VERSION 3.18)
project(tokcli LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# No -march flag: a wheel must run on any processor of its architecture.
nanobind_add_module(_native NOMINSIZE tokcli/kernels/src/module.cpp tokcli/kernels/src/training.cpp)
if(NOT MSVC)
  target_compile_options(_native PRIVATE -Wall -Wextra)
endif()
install(TARGETS _native LIBRARY DESTINATION tokcli/kernels)
