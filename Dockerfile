# docs/deployment.md says how to run this image, and what has been tested.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
ARG DEBIAN_IMAGE=debian:bookworm-slim

# The base for a machine with no GPU. It is built only with --build-arg SGLANG_IMAGE=cpu.
FROM ${DEBIAN_IMAGE} AS cpu
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
COPY pyproject.toml constraints.txt deploy/cpu_base.sh /tmp/base/
RUN sh /tmp/base/cpu_base.sh /tmp/base /opt/venv && rm -r /tmp/base

FROM ${SGLANG_IMAGE}

# The patched tree belongs to root, and lies outside the volume that would hide it.
ENV SGL_EAGLE_READONLY_CACHE=/opt/sgl-eagle
COPY . /tmp/sgl-eagle
RUN sh /tmp/sgl-eagle/deploy/install.sh /tmp/sgl-eagle \
    && rm -r /tmp/sgl-eagle \
    && useradd --uid 10001 --gid 0 --home-dir /cache --no-create-home --no-log-init eagle \
    && install -d -o 10001 -g 0 -m 775 /cache /cache/huggingface /data

# Downloads, compiled kernels and bytecode all go under /cache. With USER set, any uid in group 0
# works without an entry in /etc/passwd.
ENV HOME=/cache \
    USER=eagle \
    HF_HOME=/cache/huggingface \
    PYTHONPYCACHEPREFIX=/cache/bytecode \
    PYTHONSAFEPATH=1 \
    SGL_EAGLE_METRICS=1
USER 10001:0
WORKDIR /cache
EXPOSE 30000

# How long /health waits for a step. One miss also fails /ready and skips the drain, and a long
# prefill or a kernel's compilation may take longer than SGLang's default of 20 s.
ENV SGLANG_HEALTH_CHECK_TIMEOUT=120
# A first start downloads the weights and compiles kernels. A pass ends the start period early.
HEALTHCHECK --start-period=2h --interval=30s --timeout=130s --retries=3 \
    CMD ["python3", "-m", "sgl_eagle.launch.health"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["sgl-eagle"]
CMD ["serve"]
