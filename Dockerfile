# A CPU image. docs/deployment.md says how to run it.
FROM python:3.13-bookworm AS build
WORKDIR /source
COPY CMakeLists.txt LICENSE README.md pyproject.toml ./
COPY native native
COPY src src
# Every instruction set, as the image may run on another CPU.
RUN python -m venv /opt/truestep && TRUESTEP_BUILD_ISAS=all /opt/truestep/bin/pip install --verbose .

FROM python:3.13-slim-bookworm
COPY --from=build /opt/truestep /opt/truestep
RUN useradd --uid 1000 --home-dir /data --create-home truestep
USER 1000
ENV PATH=/opt/truestep/bin:$PATH HOME=/data TRUESTEP_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=10m \
  CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["truestep"]
CMD ["serve", "HuggingFaceTB/SmolLM2-360M-Instruct"]
