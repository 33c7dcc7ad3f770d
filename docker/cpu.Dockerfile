# docker build -f docker/cpu.Dockerfile -t bulkhead:cpu .
FROM debian:12.15-slim

ARG TORCH_INDEX_URL
RUN --mount=type=bind,target=/source /source/docker/install-cpu.sh /source

ENV PATH=/opt/bulkhead/bin:$PATH HOME=/home/bulkhead
USER 10001:10001
WORKDIR /home/bulkhead
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --timeout=15s --start-period=30m CMD ["bulkhead", "probe"]
# Beyond loopback, serve restricts Triton's control calls. tini reaps the ranks of a stub that has died.
ENTRYPOINT ["tini", "--", "bulkhead", "serve", "--host=0.0.0.0"]
CMD ["/models"]
