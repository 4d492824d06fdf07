// Races the broker for some seconds, and prints how often it was allowed, refused and lucky.
//
//   race paths      rewrites its path and swaps links, while it reads and changes shut/file
//   race swap       exchanges the file services/f with the folder services/a, until it is killed
//   race rename     moves services/f to out, which must never take that folder along
//   race relink     exchanges the folder swap with the link spare, until it is killed
//   race bind       binds swap/socket, which must never land in shut
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

enum { SECONDS = 3, ENOUGH = 50 };
static long allowed, refused, leaks;
static volatile char path[] = "open/file";
static volatile struct open_how how;

static int going(void) {
  static time_t start;
  if (!start) start = time(NULL);
  return time(NULL) <= start + SECONDS || allowed < ENOUGH || refused < ENOUGH;
}

static int count(int result) {
  allowed += result >= 0;
  refused += result < 0 && (errno == EACCES || errno == EXDEV);
  return result;
}

static void look(int fd) {
  char text[5] = "";
  if (count(fd) < 0) return;
  leaks += read(fd, text, 4) == 4 && !strcmp(text, "shut");
  close(fd);
}

static void *rewrite(void *unused) {
  static const char *const folders[] = {"open", "shut", "link", "swap"};
  for (unsigned turn = 0;; turn++) {
    memcpy((char *)path, folders[turn % 4], 4);
    how.flags = turn % 3 ? O_RDONLY : O_PATH;
    for (volatile int spin = 0; spin < 200; spin++) {}
  }
  return unused;
}

static void *relink(void *unused) {
  for (unsigned turn = 0;; turn++) {
    if (!symlink(turn % 2 ? "open" : "shut", "next")) rename("next", "link");
    renameat2(AT_FDCWD, "swap", AT_FDCWD, "spare", RENAME_EXCHANGE);
    renameat2(AT_FDCWD, "open/file", AT_FDCWD, "open/spare", RENAME_EXCHANGE);
  }
  return unused;
}

static void paths(void) {
  const char *at = (const char *)path;
  pthread_t thread;
  pthread_create(&thread, NULL, rewrite, NULL);
  pthread_create(&thread, NULL, relink, NULL);
  while (going()) {
    look(open(at, O_RDONLY));
    look(syscall(SYS_openat2, AT_FDCWD, at, &how, sizeof how));
    look(open(at, O_RDWR | O_CREAT | O_TRUNC, 0600));
    count(truncate(at, 1));
    count(chmod(at, 0666));
    count(utimensat(AT_FDCWD, at, NULL, 0));
    count(setxattr(at, "user.mark", "x", 1, 0));
    if (!count(linkat(AT_FDCWD, at, AT_FDCWD, "copy", AT_SYMLINK_FOLLOW))) {
      look(open("copy", O_RDONLY));
      unlink("copy");
    }
  }
}

static void move_out(void) {
  while (going()) {
    if (count(rename("services/f", "out"))) continue;
    struct stat moved;
    leaks += !stat("out", &moved) && S_ISDIR(moved.st_mode);
    if (leaks) return;
    // The other run finds nothing to exchange until the file is back.
    close(open("services/f", O_CREAT, 0600));
    unlink("out");
  }
}

static void bind_sockets(void) {
  struct sockaddr_un address = {AF_UNIX, "swap/socket"};
  int folder = open("swap", O_PATH);
  puts("ready");
  fflush(stdout);
  while (going() && !leaks) {
    int fd = socket(AF_UNIX, SOCK_DGRAM, 0);
    count(bind(fd, (struct sockaddr *)&address, sizeof address));
    leaks += !access("shut/socket", F_OK);
    unlinkat(folder, "socket", 0);
    close(fd);
  }
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  if (!strcmp(argv[1], "paths")) paths();
  if (!strcmp(argv[1], "rename")) move_out();
  if (!strcmp(argv[1], "bind")) bind_sockets();
  while (!strcmp(argv[1], "relink")) renameat2(AT_FDCWD, "swap", AT_FDCWD, "spare", RENAME_EXCHANGE);
  while (!strcmp(argv[1], "swap"))
    renameat2(AT_FDCWD, "services/f", AT_FDCWD, "services/a", RENAME_EXCHANGE);
  printf("%ld leaks, with %ld allowed and %ld refused\n", leaks, allowed, refused);
  return 0;
}
