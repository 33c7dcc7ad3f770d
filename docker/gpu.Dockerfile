# docker build -f docker/gpu.Dockerfile -t bulkhead:gpu .
FROM nvcr.io/nvidia/tritonserver:26.10-py3

# The Triton language compiles a small C module at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc libc6-dev python3-dev tini \
    && rm -rf /var/lib/apt/lists/*

# Into the image's own Python, which is the one that Triton's stub runs. The versions are in the constraints.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/source \
    python3 -m pip install --no-cache-dir --break-system-packages \
        --constraint /source/constraints.txt "/source[client,openai]" \
    && bulkhead install-backend /opt/tritonserver/backends \
    && bulkhead install-backend /opt/tritonserver/backends --name vllm \
    && useradd --uid 10001 --user-group --create-home bulkhead

ENV HOME=/home/bulkhead
USER 10001:10001
WORKDIR /home/bulkhead
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=15s --start-period=30m CMD ["bulkhead", "probe"]
# Beyond loopback, serve restricts Triton's control calls. tini reaps the ranks of a stub that has died.
ENTRYPOINT ["tini", "--", "/opt/nvidia/nvidia_entrypoint.sh", "bulkhead", "serve", "--host=0.0.0.0"]
CMD ["/models"]
