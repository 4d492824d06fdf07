// Runs a path again and again while it is being changed, and prints how each try ended.
//
//   exec-race A B [traced]   another thread rewrites the path, from A to B and back
//   exec-race A              another thread points the link "link" at "open" and "shut" in turn
//   exec-race                prints the name of its own file, as a static program that opens nothing
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SECONDS_FOR_A_RUN = 120, SECONDS_FOR_KILLS = 10, ENOUGH = 3 };
static char path[64], **words;

static void *change(void *unused) {
  for (unsigned turn = 0;; turn++) {
    if (words[2]) strcpy(path, words[1 + turn % 2]);
    else if (!symlink(turn % 2 ? "open" : "shut", "next")) rename("next", "link");
    if (turn % 64 < 2) usleep(1);
  }
  return unused;
}

int main(int argc, char **argv) {
  if (argc < 2) return readlink("/proc/self/exe", path, sizeof path - 1) < 0 || puts(path) < 0;
  long ran = 0, refused = 0, killed = 0;
  pthread_t thread;
  words = argv;
  strcpy(path, argv[1]);
  pthread_create(&thread, NULL, change, NULL);
  time_t start = time(NULL);
  while ((!ran || killed < ENOUGH) && time(NULL) < start + (ran ? SECONDS_FOR_KILLS : SECONDS_FOR_A_RUN)) {
    int status;
    pid_t child = vfork();
    if (!child) {
      if (argc > 3) ptrace(PTRACE_TRACEME, 0, 0, 0);
      execl(path, "program", NULL);
      _exit(errno);
    }
    while (waitpid(child, &status, 0) == child && WIFSTOPPED(status)) ptrace(PTRACE_CONT, child, 0, 0);
    ran += status == 0;
    refused += WEXITSTATUS(status) == EACCES;
    killed += WTERMSIG(status) == SIGKILL;
  }
  printf("%ld ran, %ld refused, %ld killed\n", ran, refused, killed);
  return 0;
}
