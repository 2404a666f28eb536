# docker compose up --scale client=20
# docker compose cp server:/work/runs/. results
#
# docs/deployment.md explains FEDMIX_ARGS, FEDMIX_CLIENT_ARGS, FEDMIX_DATA and FEDMIX_FILES.

x-container: &container
  image: fedmix:cpu
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# A mount cannot be left out, so /dev/null stands in for a folder that was not given.
x-data: &data
  type: bind
  source: ${FEDMIX_DATA:-/dev/null}
  target: /work/data
  read_only: true
  bind: { create_host_path: false }

x-files: &files
  <<: *data
  source: ${FEDMIX_FILES:-/dev/null}
  target: /work/files

services:
  server:
    <<: *container
    build: .
    pull_policy: build
    command: >-
      server --advertise server --secrets /secrets
      ${FEDMIX_DATA:+--set data.path=data} ${FEDMIX_ARGS:-}
    volumes:
      - runs:/work/runs
      - invite:/secrets
      - keys:/secrets/private
      - cache:/cache
      - *data
      - *files
    healthcheck:
      # The port opens once the data has loaded, and a finished run closes it seconds later.
      # `fedmix health` costs too much to run this often.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/8470"]
      interval: 1s
      # A day. In a start_period, newer engines would probe only every 5 s.
      retries: 86400

  client:
    <<: *container
    pull_policy: never # the server's build makes it
    command: >-
      client --invite /secrets/invite.json --wait 60
      ${FEDMIX_DATA:+--benchmark-data data} ${FEDMIX_CLIENT_ARGS:-}
    volumes:
      - invite:/secrets:ro
      - cache:/cache
      - *data
      - *files
    depends_on:
      server:
        condition: service_healthy

volumes:
  runs:
  invite:
  keys:
  cache:
