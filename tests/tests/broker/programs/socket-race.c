// Connects and adds watches while another thread changes the path and the descriptor.
// Prints how often it got something from the denied folder "shut".
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { SECONDS = 2, SLOT = 100 };
static volatile struct sockaddr_un address = {AF_UNIX, "open/socket"};
static volatile char folder[] = "open";
static volatile int sockets[2] = {-1, -1};

static void *change(void *unused) {
  for (unsigned turn = 0;; turn++) {
    memcpy((char *)folder, turn % 2 ? "open" : "shut", 4);
    memcpy((char *)address.sun_path, (char *)folder, 4);
    // The kernel refuses this family, so nothing is sent anywhere.
    address.sun_family = turn % 3 ? AF_UNIX : AF_APPLETALK;
    dup2(sockets[turn % 5 == 0], SLOT);
    if (turn % 61 == 0) usleep(1);
  }
  return unused;
}

int main(void) {
  long leaks = 0, connected = 0, watched = 0;
  int group = inotify_init(), allowed = inotify_add_watch(group, "open", IN_CREATE);
  pthread_t thread;
  pthread_create(&thread, NULL, change, NULL);
  sockets[1] = socket(AF_INET, SOCK_STREAM, 0);
  for (time_t start = time(NULL); time(NULL) <= start + SECONDS || !connected || !watched;) {
    int watch = inotify_add_watch(group, (char *)folder, IN_CREATE), own = socket(AF_UNIX, SOCK_STREAM, 0);
    watched += watch == allowed;
    leaks += watch >= 0 && watch != allowed;
    dup2(sockets[0] = own, SLOT);
    if (!connect(SLOT, (struct sockaddr *)&address, sizeof address)) {
      char first = 0;
      struct pollfd ready = {own, POLLIN};
      if (poll(&ready, 1, 100) == 1) recv(own, &first, 1, MSG_DONTWAIT);
      connected += first == 'o';
      leaks += first == 's';
    }
    close(own);
  }
  printf("%ld leaks, with %ld connections and %ld watches\n", leaks, connected, watched);
  return 0;
}
