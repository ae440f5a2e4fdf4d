# From the repository's root: docker build -f deploy/Dockerfile -t ebbtide:0.1.0 .
ARG BASE=python:3.11-slim

FROM $BASE AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY requirements/app.txt requirements/build.txt ./
RUN python3 -m venv /opt/ebbtide && /opt/ebbtide/bin/pip install --require-hashes -r app.txt
RUN python3 -m venv tools && tools/bin/pip install --require-hashes -r build.txt
COPY pyproject.toml README.md celeryconfig.py ./
COPY migrations migrations
COPY app app
RUN tools/bin/hatchling build --target wheel && /opt/ebbtide/bin/pip install --no-deps dist/*.whl

# Providers' SDKs, such as "kubernetes,ec2". These alone are not pinned.
ARG EXTRAS=""
RUN [ -z "$EXTRAS" ] || /opt/ebbtide/bin/pip install "$(ls dist/*.whl)[$EXTRAS]"

FROM $BASE
RUN useradd --uid 10001 --no-log-init --create-home ebbtide
COPY --from=build /opt/ebbtide /opt/ebbtide
ENV PATH=/opt/ebbtide/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/ebbtide
EXPOSE 8400
ENTRYPOINT ["ebbtide"]
CMD ["api", "--host", "0.0.0.0"]
