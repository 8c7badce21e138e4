# `fisheye serve`, without ROS, for linux/amd64 and linux/arm64. See docs/guides/serve.md.
ARG BASE_IMAGE=python:3.14-slim

# The package's wheel is pure Python, so it is built without emulation.
FROM --platform=$BUILDPLATFORM $BASE_IMAGE AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM $BASE_IMAGE
RUN --mount=type=bind,from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --only-binary :all: /wheel/*.whl
RUN install -d -o 10001 -g 10001 -m 0700 /data

# One volume holds the room files and, as the home directory, all state. Any `--user` that owns it works.
USER 10001:10001
ENV HOME=/data FISHEYE_HEARTBEAT=/dev/shm/fisheye.heartbeat
WORKDIR /data
VOLUME /data

# A building's dashboard, the first room's, and BACnet.
EXPOSE 8400 8484 47808/udp
HEALTHCHECK --interval=30s --start-period=60s \
    CMD find "$FISHEYE_HEARTBEAT" -newermt "30 seconds ago" | grep -q .
ENTRYPOINT ["fisheye"]
CMD ["serve", "room.yaml"]
