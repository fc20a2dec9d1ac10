# An etcd of one member, as the arbiter of compose.standbys.yaml.

# A Debian image, or any that has etcd and useradd already.
ARG BASE=debian:12-slim

FROM ${BASE}
RUN command -v etcd || { \
        apt-get update && apt-get install --yes --no-install-recommends etcd-server && rm -r /var/lib/apt/lists; }
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group arbiter && install -d -m 700 -o arbiter -g arbiter /data
USER 10001:10001
EXPOSE 2379
CMD ["etcd", "--data-dir=/data", "--listen-client-urls=http://0.0.0.0:2379", "--advertise-client-urls=http://etcd:2379"]
