cmake_minimum_required(VERSION 3.16)
project(mc2_test LANGUAGES CXX)

option(MC2_STRICT "Treat warnings as errors, and build with the address and undefined-behaviour sanitizers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# Most of the compile time goes to the standard headers, which this reads once for each target.
set(CMAKE_UNITY_BUILD ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion)
if(MC2_STRICT)
  add_compile_options(-Werror -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()
find_package(Threads REQUIRED)

add_library(common STATIC common/formats.cpp common/manifest.cpp)
target_include_directories(common PUBLIC .)

add_library(golden STATIC
  golden/case.cpp golden/dense.cpp golden/engram.cpp golden/exchanges.cpp golden/experts.cpp
  golden/low_bit_sums.cpp golden/matrix.cpp)
target_link_libraries(golden PUBLIC common Threads::Threads)

add_executable(mc2_golden golden/main.cpp)
target_link_libraries(mc2_golden PRIVATE golden)

add_executable(mc2_aclnn_runner runner/call.cpp runner/cann.cpp runner/main.cpp)
target_link_libraries(mc2_aclnn_runner PRIVATE common ${CMAKE_DL_LIBS})

add_executable(mc2_tests EXCLUDE_FROM_ALL tests/unit_tests.cpp)
target_link_libraries(mc2_tests PRIVATE golden)
