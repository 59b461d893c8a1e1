#!/usr/bin/env bash
# Builds cpp/bin/mc2_golden and cpp/bin/mc2_aclnn_runner. One build serves every chip, so "david" changes nothing.
set -euo pipefail
cd "$(dirname "$0")"

cmake -S . -B build -DCMAKE_RUNTIME_OUTPUT_DIRECTORY="$PWD/bin"
cmake --build build --parallel 2
