# Build from the root of the checkout: docker build -f deploy/Dockerfile -t banditd .
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /build
COPY requirements.lock requirements-dev.lock ./
RUN python -m venv /opt/banditd && /opt/banditd/bin/pip install --no-deps -r requirements.lock
# The extra `parquet`. A worker never imports it, so it takes memory only during an export.
RUN /opt/banditd/bin/pip install --no-deps -c requirements-dev.lock pyarrow
COPY . ./
RUN /opt/banditd/bin/pip install --no-deps . && /opt/banditd/bin/pip check
RUN install -m 755 deploy/entrypoint.sh /usr/local/bin/banditd

FROM ${BASE}
RUN useradd --uid 10001 --user-group --home-dir /data banditd && install -d -o banditd -g banditd -m 700 /data
COPY --from=build /opt/banditd /opt/banditd
COPY --from=build /usr/local/bin/banditd /usr/local/bin/banditd
# A container's output is collected, so the first start must not print keys.
ENV BANDITD_DATA_DIR=/data BANDITD_PRINT_KEYS=false PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "from http.client import HTTPConnection; connection = HTTPConnection('127.0.0.1', 8000); connection.request('GET', '/readyz'); raise SystemExit(connection.getresponse().status != 200)"]
ENTRYPOINT ["banditd"]
CMD ["serve", "--host", "0.0.0.0"]
