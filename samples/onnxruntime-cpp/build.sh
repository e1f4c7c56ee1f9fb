#!/usr/bin/env bash
# Compiles the sample to FOLDER/stream, and copies ONNX Runtime's library from its wheel beside it.
#   build.sh FOLDER [COMPILER_FLAGS...]
# CXX names the compiler, and ONNXRUNTIME_LIB a folder with another libonnxruntime.so.1.*.
set -euo pipefail
folder=${1:?give the folder that mamba3 native onnxruntime wrote}
lib=${ONNXRUNTIME_LIB:-$("${PYTHON:-python}" -c 'import onnxruntime; print(onnxruntime.__path__[0])')/capi}
cp "$lib"/libonnxruntime.so.1.* "$folder/libonnxruntime.so.1"
${CXX:-c++} -std=c++17 -O1 -I"$folder" "${@:2}" "$(dirname "$0")/main.cpp" "$folder/libonnxruntime.so.1" \
  -Wl,-rpath,'$ORIGIN' -o "$folder/stream"
