#!/bin/sh
# Builds llama.cpp's libraries so that they run on other machines too, as in an image: build-llama.sh SOURCE OUT [CMAKE FLAGS]
set -eu
source=$1 out=$2
shift 2
# On x86 there is a backend for each generation of CPU, and the best is chosen at run time.
[ "$(uname -m)" != x86_64 ] || set -- -DGGML_CPU_ALL_VARIANTS=ON "$@"
cmake -S "$source" -B "$source/build" -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON \
  -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
  -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF \
  -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON '-DCMAKE_INSTALL_RPATH=$ORIGIN' "$@"
cmake --build "$source/build" --parallel "$(nproc)" --target llama
mkdir -p "$out"
cp -P "$source"/build/bin/lib*.so* "$out"
