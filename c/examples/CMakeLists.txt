cmake_minimum_required(VERSION 3.18)
project(castiron_examples C CXX)
option(WITH_CUDA "Run on a GPU" OFF)

find_package(castiron 0.1 REQUIRED)

add_executable(rms_norm rms_norm.cpp)
target_link_libraries(rms_norm castiron::castiron castiron::caster)

add_executable(quantize quantize.c)
target_link_libraries(quantize castiron::static)

if(WITH_CUDA)
  find_path(CUDA_DRIVER_INCLUDE cuda.h PATHS /usr/local/cuda/include REQUIRED)
  find_library(CUDA_DRIVER cuda REQUIRED)
  foreach(example rms_norm quantize)
    target_compile_definitions(${example} PRIVATE WITH_CUDA)
    target_include_directories(${example} SYSTEM PRIVATE ${CUDA_DRIVER_INCLUDE})
    target_link_libraries(${example} ${CUDA_DRIVER})
  endforeach()
endif()
