# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --scale client=4
#
# Every replica sees every GPU, and takes the one that its slot on this machine points to.

services:
  server:
    image: fedmix:cuda
    build:
      args:
        TORCH: ${FEDMIX_TORCH:-cu130}

  client:
    image: fedmix:cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]
