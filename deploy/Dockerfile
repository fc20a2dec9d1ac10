# One image for shards and trainers. From the repository's root:
#   docker build -f deploy/Dockerfile -t pserver .
#   docker build -f deploy/Dockerfile -t pserver:cuda --build-arg CUDA=12 .

# Any glibc image with Python 3.11 or later and its venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS install
# 12 or 13 adds CuPy, the CUDA runtime and NVRTC. The driver comes from the host.
ARG CUDA=
# build/wheels installs from that folder alone, with no package index.
ARG WHEELS=
COPY . /source
# Numba's cache records each kernel file's time, of which an exported image keeps only whole seconds.
RUN python3 -m venv /opt/pserver \
    && /opt/pserver/bin/pip install --no-cache-dir --disable-pip-version-check \
        ${WHEELS:+--no-index --find-links "/source/$WHEELS"} \
        "/source${CUDA:+[cuda$CUDA]}" ${CUDA:+"cuda-toolkit[cudart,nvrtc]==$CUDA.*"} \
    && cd /opt/pserver/lib/python3*/site-packages \
    && find pserver_kernels -name '*.py' -exec touch -d "@$(date +%s)" {} + \
    && /opt/pserver/bin/python -m compileall -q pserver_kernels \
    && cp /source/deploy/example.py /opt/pserver/

FROM ${BASE}
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home pserver \
    && install -d -o pserver -g pserver /data /checkpoints /secrets /var/cache/pserver
USER 10001:10001
WORKDIR /home/pserver
ENV PATH=/opt/pserver/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/var/cache/pserver/numba \
    CUPY_CACHE_DIR=/var/cache/pserver/cupy
# GKE mounts the host's GPU driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
EXPOSE 7100
# These defaults are not ENV, so that they apply to no other command.
CMD ["sh", "-c", "exec pserver serve --listen=\"${PSERVER_LISTEN:-0.0.0.0:7100}\" --data-dir=\"${PSERVER_DATA_DIR:-/data}\""]
COPY --from=install /opt/pserver /opt/pserver
# A short run checks the install and compiles the kernels for this machine's model of CPU.
RUN pserver launch -- python /opt/pserver/example.py --steps 2
