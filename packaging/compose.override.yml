# Gives Temporality's kernel the daemon's socket and the launcher. Put this beside its
# docker-compose.yml. The kernel must then, as docs/temporality.md has it in full:
#   1. register every container before its first command;
#   2. fail closed: on an error or no answer, remove the container and fail the command;
#   3. skip the launcher only when the answer's backend is "bpf".
services:
  agent-kernel:
    environment:
      KERNEL_SANDBOX_LAUNCHER: /usr/lib/fs-agent/fs-agent
    volumes:
      # The folder, not the socket: a socket that is made anew would not show in the container.
      - type: bind
        source: /run/fs-agent
        target: /run/fs-agent
        read_only: true
      # The folder, not the program: an upgrade replaces the file, and its mount would keep the old one.
      - type: bind
        source: /usr/lib/fs-agent
        target: /usr/lib/fs-agent
        read_only: true
