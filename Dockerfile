# docker build --tag fedmix:cpu .
# docker build --tag fedmix:cuda --build-arg TORCH=cu130 .

# The slow layers below depend on this list alone, so no other change makes them run again.
FROM python:3.11-slim AS requirements
COPY pyproject.toml .
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    >/requirements.txt

FROM python:3.11-slim
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# A folder of PyTorch's wheel index: cpu, or a CUDA release such as cu130.
ARG TORCH=cpu
COPY --from=requirements /requirements.txt /
RUN pip install --index-url "https://download.pytorch.org/whl/$TORCH" \
        $(grep '^torch' /requirements.txt) \
    && pip install --requirement /requirements.txt

# A new volume takes its owner and mode from these. `fedmix up` may run as another user.
RUN install -d -o 10001 -g 10001 /work /work/runs /secrets \
    && install -d -o 10001 -g 10001 -m 700 /secrets/private \
    && install -d -m 1777 /state /cache
# With HOME and USER set, no user needs an entry in /etc/passwd.
ENV HOME=/tmp USER=fedmix XDG_STATE_HOME=/state XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
# GKE mounts the driver here, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
LABEL fedmix.torch=$TORCH
WORKDIR /work

COPY . /src
RUN HOME=/root pip install --no-deps /src

USER 10001:10001
ENTRYPOINT ["fedmix"]
CMD ["--help"]
