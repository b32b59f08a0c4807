# docs/deployment.md says how to run this image, and what has been tested.
ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1
FROM ${SGLANG_IMAGE}

# The patched tree belongs to root, and lies outside the volume that would hide it.
ENV SGL_EAGLE_READONLY_CACHE=/opt/sgl-eagle
COPY . /tmp/sgl-eagle
RUN sh /tmp/sgl-eagle/deploy/install.sh /tmp/sgl-eagle \
    && rm -r /tmp/sgl-eagle \
    && useradd --uid 10001 --gid 0 --home-dir /cache --no-create-home --no-log-init eagle \
    && install -d -o 10001 -g 0 -m 775 /cache /cache/huggingface

# Downloads, compiled kernels and bytecode all go under /cache. With USER set, any uid in group 0
# works without an entry in /etc/passwd.
ENV HOME=/cache \
    USER=eagle \
    HF_HOME=/cache/huggingface \
    PYTHONPYCACHEPREFIX=/cache/bytecode \
    PYTHONSAFEPATH=1
USER 10001:0
WORKDIR /cache
EXPOSE 30000

# A first start downloads the weights and compiles kernels. A pass ends the start period early.
HEALTHCHECK --start-period=2h --interval=30s --timeout=30s --retries=3 \
    CMD ["python3", "-m", "sgl_eagle.launch.health"]
STOPSIGNAL SIGTERM
ENTRYPOINT ["sgl-eagle"]
CMD ["serve"]
