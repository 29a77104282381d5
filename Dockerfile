# The CPU server. docs/team.md says how to run it.
FROM python:3.12-bookworm AS build
COPY . /source
RUN pip wheel --no-cache-dir --wheel-dir /wheels /source

FROM python:3.12-slim-bookworm
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index --find-links /wheels warmline \
    && useradd --uid 1000 --create-home --home-dir /data warmline
USER warmline
# Models, caches and sessions are all under the home folder.
WORKDIR /data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["warmline"]
CMD ["serve", "--host", "0.0.0.0"]
