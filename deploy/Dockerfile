# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu  -t baton:dev .
#   docker build -f deploy/Dockerfile --target cuda -t baton:dev-cuda .
ARG CUDA=12.8.1

# Debian 12's C library is old enough for the binary to run in vLLM's and SGLang's images too.
FROM golang:1.26-bookworm AS baton
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=dev
RUN go build -trimpath -ldflags "-s -w -X main.version=${VERSION}" -o /baton ./cmd/baton

FROM debian:bookworm-slim AS llama-source
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates git
RUN git clone --depth 1 --branch v1.0.0 https://github.com/ggml-org/llama.cpp /llama.cpp
COPY deploy/build-llama.sh /llama.cpp/

FROM debian:bookworm-slim AS llama-cpu
RUN apt-get update && apt-get install -y --no-install-recommends build-essential cmake
COPY --from=llama-source /llama.cpp /llama.cpp
RUN /llama.cpp/build-llama.sh /llama.cpp /opt/llama

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS llama-cuda
RUN apt-get update && apt-get install -y --no-install-recommends build-essential cmake
COPY --from=llama-source /llama.cpp /llama.cpp
# llama.cpp's default leaves data-centre GPUs only PTX, which every new pod would compile at its start.
# This is machine code for T4, A100, A10, L4 and L40S, H100 and H200, B200 and RTX 50, and PTX for what comes later.
ARG CUDA_ARCHITECTURES="75-real;80-real;86-real;89-real;90-real;100-real;120a-real;90-virtual"
RUN /llama.cpp/build-llama.sh /llama.cpp /opt/llama -DGGML_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}"

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04 AS cuda
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libffi8 libgomp1 && rm -rf /var/lib/apt/lists \
    && install -d -o 65532 -g 65532 /var/cache/baton /run/baton
COPY --from=llama-cuda /opt/llama /opt/llama
COPY --from=baton /baton /usr/local/bin/baton
ENV BATON_LLAMA_LIB=/opt/llama BATON_CACHE_DIR=/var/cache/baton HOME=/var/cache/baton
USER 65532:65532
EXPOSE 8000 9000
ENTRYPOINT ["baton"]

FROM debian:bookworm-slim AS cpu
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libffi8 libgomp1 && rm -rf /var/lib/apt/lists \
    && install -d -o 65532 -g 65532 /var/cache/baton /run/baton
COPY --from=llama-cpu /opt/llama /opt/llama
COPY --from=baton /baton /usr/local/bin/baton
ENV BATON_LLAMA_LIB=/opt/llama BATON_CACHE_DIR=/var/cache/baton HOME=/var/cache/baton
USER 65532:65532
EXPOSE 8000 9000
ENTRYPOINT ["baton"]
